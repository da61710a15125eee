"""`compare()`: rank several runs."""

from dataclasses import dataclass
from typing import Any, cast

from mlx_report.analysis.findings import comparison
from mlx_report.analysis.monitored_metrics import apply_monitor, check_metric_keys
from mlx_report.analysis.ranking import RankingOutcome
from mlx_report.api.results import CommandResult, PathLike, to_path_string
from mlx_report.api.runs import Run, Runs
from mlx_report.runs.search import collect_runs
from mlx_report.utils.config import to_json_config
from mlx_report.utils.metrics import Mode
from mlx_report.views import as_json
from mlx_report.views.compare import show_comparison


@dataclass(frozen=True, repr=False)
class Compared(CommandResult):
    """The result of `compare()`.

    Attributes:
        outcome: Whether the winner's lead is significant.
        winner: The leading run, if the runs can be ranked.
        runs: All the runs, best first.
    """

    outcome: RankingOutcome
    winner: Run | None
    runs: Runs
    _comparison: comparison.Comparison
    _paths: list[str]
    _metric: str | None

    def show(self) -> None:
        show_comparison(self._comparison, self._paths, self._metric)

    def as_json(self) -> dict[str, Any]:
        return to_json_config(as_json.comparison_to_json(self._comparison))


def compare(
    *paths: PathLike | Run | list[Run],
    monitor: str | None = None,
    mode: Mode | None = None,
    metric: str | None = None,
) -> Compared:
    """Rank runs, as `mlx_report compare` does.

    Args:
        paths: Runs, lists of runs, or folders that contain runs. The default is ".".
        monitor: The metric to rank by. The default is each run's own monitored metric.
        mode: "min" or "max". Needed only if it cannot be inferred from the metric's name.
        metric: The metric to chart.

    Raises:
        UsageError: A path has no runs, or a metric is unknown.
    """
    names: list[str] = []
    for path in paths:
        names += map(to_path_string, path if isinstance(path, list) else [path])
    names = names or ["."]
    if mode and not monitor:
        monitor = metric
    runs = apply_monitor(list(collect_runs(names, Run)), monitor, mode)
    check_metric_keys([metric] if metric else [], runs)
    result = comparison.compare_runs(runs, metric)
    ranked = Runs(cast(list[Run], result.ranked))
    return Compared(
        outcome=result.ranking.outcome,
        winner=ranked[0] if result.winner else None,
        runs=ranked,
        _comparison=result,
        _paths=names,
        _metric=metric,
    )
