"""`compare`: several runs, best first."""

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
    """`runs` are best first. `winner` is the leader, and `outcome` says whether it really leads."""

    outcome: RankingOutcome
    winner: Run | None
    runs: Runs
    _found: comparison.Comparison
    _paths: list[str]
    _metric: str | None

    def show(self) -> None:
        show_comparison(self._found, self._paths, self._metric)

    def as_json(self) -> dict[str, Any]:
        return to_json_config(as_json.comparison_to_json(self._found))


def compare(
    *paths: PathLike | Run | list[Run],
    monitor: str | None = None,
    mode: Mode | None = None,
    metric: str | None = None,
) -> Compared:
    """Rank the runs at or below some folders, as `mlx_report compare` does. Raises UsageError."""
    each = (one for path in paths for one in (path if isinstance(path, list) else [path]))
    names = list(map(to_path_string, each)) or ["."]
    runs = apply_monitor(
        list(collect_runs(names, Run)), monitor or (metric if mode else None), mode
    )
    check_metric_keys([metric] if metric else [], runs)
    found = comparison.compare_runs(runs, metric)
    ranked = Runs(cast(list[Run], found.ranked))
    return Compared(
        found.ranking.outcome, ranked[0] if found.winner else None, ranked, found, names, metric
    )
