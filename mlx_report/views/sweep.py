"""The output of `sweep`: its plan, a line for each trial's round, and the ranking."""

from fractions import Fraction

from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.trials import find_best_so_far, is_paused
from mlx_report.runs.run import StoredRun
from mlx_report.training.sweep.plan import SweepPlan
from mlx_report.training.sweep.runner import TrialOutcome
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import (
    escape_unprintable,
    format_count,
    format_number,
    format_percent,
)
from mlx_report.utils.metrics import MIN_EXAMPLES, get_display_name
from mlx_report.utils.training_config import to_flag
from mlx_report.views.notification import format_end_notification
from mlx_report.views.ranking import describe_comparison
from mlx_report.views.run_summary import show_run_summary
from mlx_report.views.terminal import (
    escape_text,
    make_console,
    make_table,
    print_finding,
    print_statement,
)


def format_plan(plan: SweepPlan) -> list[str]:
    """Return the lines that say what a sweep is going to train."""
    lists = " ".join(
        f"{to_flag(name)} {','.join(map(str, values))}" for name, values in plan.grid.items()
    )
    lines = [f"Sweep of {len(plan.trials)} trials in {plan.folder}: {lists}"]
    for number, current in enumerate(plan.rounds, 1):
        if number == 1:
            who = "all trials train"
        elif current.trials == 1:
            who = "the best trains"
        else:
            who = f"the best {current.trials} train"
        lines.append(f"  Round {number}: {who} to {_format_point(plan, current.share)}")
    lines.append(
        f"That is {format_percent(float(plan.share_of_grid))} of the steps of a full grid."
    )
    validated = min(trial.config.val_batches * trial.config.batch_size for trial in plan.trials)
    if 0 < validated < MIN_EXAMPLES:
        lines.append(
            f"! --val-batches limits each validation to {format_count(validated, 'example')}. "
            f"Raise it, since ranking the trials needs at least {MIN_EXAMPLES}."
        )
    return lines


def _format_point(plan: SweepPlan, share: Fraction) -> str:
    """Name the end of a round: by its step, unless that differs between the trials."""
    steps = {trial.get_stop_step(share) for trial in plan.trials}
    return f"step {steps.pop():,}" if len(steps) == 1 else f"{float(share):.0%} of the steps"


def format_outcome(outcome: TrialOutcome) -> str:
    """Return the line for a trial that has done a round, or has failed."""
    run = outcome.run
    if run is None or outcome.problem is not None:
        return f"{outcome.trial.name}: {outcome.problem}"
    best = find_best_so_far(run, outcome.step)
    if best is None or run.objective is None:
        return f"{outcome.trial.name}: no finite validation by step {outcome.step:,}"
    metric = get_display_name(run.objective.key)
    return f"{outcome.trial.name}: best {metric} {format_number(best[1])} by step {outcome.step:,}"


def show_sweep(plan: SweepPlan, comparison: Comparison, steps_trained: int) -> None:
    """Print the ranked trials, whether the lead is real, and the winner's own report."""
    console = make_console()
    shares = [current.share for current in plan.rounds]
    trials = {trial.name: trial for trial in plan.trials}
    rows = []
    for run, label in make_run_labels(comparison.ranked).items():
        trial = trials.pop(run.adapter_folder.name)
        cells = [_format_round(run, trial.get_stop_step(share)) for share in shares]
        rows.append([label, *cells, _format_ending(run)])
    rows += [[name, *[""] * len(shares), "failed before its first step"] for name in trials]
    winner = comparison.winner
    if winner is not None and winner.objective is not None:
        title = f"The best {get_display_name(winner.objective.key)} up to each point:"
        console.print(escape_text(title, "bold"), new_line_start=True)
    headers = ["trial", *(_format_point(plan, share) for share in shares), ""]
    console.print(make_table(headers, rows, numeric=range(1, len(shares) + 1)))
    share = format_percent(steps_trained / plan.grid_steps)
    console.print(f"Trained {format_count(steps_trained, 'step')}, {share} of a full grid.\n")
    print_statement(console, describe_comparison(comparison))
    for warning in list_edge_warnings(plan, winner):
        print_finding(console, warning, Advice(), alarm=True)
    if winner is not None:
        show_run_summary(winner)


def _format_round(run: StoredRun, step: int) -> str:
    """Format a run's best value up to a step, or nothing if it was stopped before that."""
    is_cut_short = is_paused(run) or run.status not in ("finished", "stopped")
    best = find_best_so_far(run, step)
    if best is None or (is_cut_short and (run.summary.step or 0) < step):
        return ""
    return format_number(best[1])


def _format_ending(run: StoredRun) -> str:
    if run.status == "finished":
        return "finished"
    return f"{run.status} at step {run.summary.step or 0:,}"


def list_edge_warnings(plan: SweepPlan, winner: StoredRun | None) -> list[str]:
    """Warn of each setting whose winning value is the lowest or the highest that was tried."""
    name = winner.adapter_folder.name if winner else None
    trial = next((trial for trial in plan.trials if trial.name == name), None)
    warnings = []
    for setting, value in trial.values.items() if trial else ():
        tried = plan.grid[setting]
        is_least_possible = value == (1 if isinstance(value, int) else 0)
        if setting != "seed" and not is_least_possible and value in (min(tried), max(tried)):
            edge, beyond = ("lowest", "lower") if value == min(tried) else ("highest", "higher")
            warnings.append(
                f"The winner has the {edge} {to_flag(setting)} that was tried, {value}. A {beyond} "
                "one may be better."
            )
    return warnings


def format_notification(plan: SweepPlan, comparison: Comparison) -> tuple[str, str]:
    """Return the title and the body of the notification for a sweep that has ended."""
    statement = describe_comparison(comparison)
    lines = [f"{statement.label} {statement.text}", *list_edge_warnings(plan, comparison.winner)]
    body = "\n".join(map(escape_unprintable, lines))
    if comparison.winner is not None:
        body += f"\n{format_end_notification(comparison.winner)[1]}"
    return escape_unprintable(f"{plan.folder.resolve().name}: sweep finished"), body
