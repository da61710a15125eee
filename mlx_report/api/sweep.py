"""`sweep()`: find the best settings by successive halving."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any, cast

from mlx_report.analysis.findings.comparison import Comparison, compare_runs
from mlx_report.analysis.ranking import RankingOutcome
from mlx_report.api.results import CommandResult
from mlx_report.api.runs import Run, Runs
from mlx_report.callbacks.delivery import notifications
from mlx_report.training.sweep.plan import SweepPlan, make_plan
from mlx_report.training.sweep.runner import run_sweep
from mlx_report.utils.config import to_json_config
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.mac import keep_awake
from mlx_report.views import as_json
from mlx_report.views import sweep as view


@dataclass(frozen=True, repr=False)
class Swept(CommandResult):
    """The result of `sweep()`.

    Attributes:
        outcome: Whether the winner's lead is significant, at equal steps.
        winner: The trial that was trained to the end.
        runs: The runs of all the trials, the best first.
        steps_trained: The steps of all the trials together.
    """

    outcome: RankingOutcome
    winner: Run | None
    runs: Runs
    steps_trained: int
    _plan: SweepPlan
    _comparison: Comparison

    def show(self) -> None:
        view.show_sweep(self._plan, self._comparison, self.steps_trained)

    def as_json(self) -> dict[str, Any]:
        result = as_json.comparison_to_json(self._comparison)
        result["warnings"] += view.list_edge_warnings(self._plan, self.winner)
        steps = {"steps_trained": self.steps_trained, "grid_steps": self._plan.grid_steps}
        return to_json_config(result | steps)


def sweep(**settings: Any) -> Swept:
    """Train several settings as `mlx_report sweep` does, and stop the worse ones early.

    Example:
        result = sweep(model="mlx_model", data="data", learning_rate=[1e-5, 1e-4], rank=[4, 16])
        print(result.winner.best.path)

    Args:
        settings: Those of `fine_tune`, with a list for any numeric one. With no list, a range of
            learning rates is tried. The trials go below `adapter_path`.

    Raises:
        UsageError: A setting cannot be used, or every trial failed.
        KeyboardInterrupt: After Ctrl-C, once the current trial is saved. Call it again to continue.
    """
    plan = make_plan(settings)
    from_environment = os.environ.get(notifications.TARGETS_VARIABLE, "").split()
    targets = notifications.parse_targets([*plan.notify, *from_environment])
    targets = notifications.filter_usable_targets(targets)
    for line in view.format_plan(plan):
        _print_progress(line)
    try:
        with contextlib.nullcontext() if plan.trials[0].config.allow_sleep else keep_awake():
            stored = run_sweep(plan, lambda outcome: _print_progress(view.format_outcome(outcome)))
    except UsageError:
        title = escape_unprintable(f"{plan.folder.resolve().name}: sweep failed")
        for target in targets:  # The error may name paths, which a notification must not.
            notifications.send_notification(target, title, "See its output.", "failure")
        raise

    comparison = compare_runs([Run(run.path) for run in stored])
    for target in targets:
        notifications.send_notification(target, *view.format_notification(plan, comparison), "info")
    ranked = Runs(cast(list[Run], comparison.ranked))
    return Swept(
        outcome=comparison.ranking.outcome,
        winner=ranked[0] if comparison.winner else None,
        runs=ranked,
        steps_trained=sum(run.summary.step or 0 for run in stored),
        _plan=plan,
        _comparison=comparison,
    )


def _print_progress(line: str) -> None:
    """Print a line to standard error, which leaves standard output to the result."""
    print(escape_unprintable(line), file=sys.stderr, flush=True)
