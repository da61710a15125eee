"""Several runs side by side: their order, what differs, and what to beware of."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlx_report.analysis import comparability, monitored_metrics, stored
from mlx_report.analysis.findings.advice import suggest_resume
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import power_state
from mlx_report.analysis.findings.rules import findings_of
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.run_ranking import RunRanking, SeedGroup, rank_runs
from mlx_report.runs.run import StoredRun, get_objective_override
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import SCORE, MonitoredMetric


@dataclass(frozen=True)
class Comparison:
    """All that `compare` and the page say of several runs."""

    ranked: list[StoredRun]
    winner: StoredRun | None  # the leader, whatever the contest's outcome
    differences: dict[str, list[Any]]  # each setting's values, in the order of `ranked`
    warnings: list[Advice]
    ranking: RunRanking

    @cached_property
    def findings(self) -> dict[StoredRun, list[Finding]]:
        return findings_of(self.ranked)

    def count_diverged(self, setting: SeedGroup) -> int:
        kinds = ({each.kind for each in self.findings[run]} for run in setting.runs)
        return len(setting.failed_runs) + sum(
            bool(each & {"divergence", "nan_validation"}) for each in kinds
        )


def compare_runs(runs: list[StoredRun], fallback: str | None = None) -> Comparison:
    """Rank the runs on one scale. `fallback` is the key to go by if no run has a best."""
    begun = [run for run in runs if not _never_began(run)] or runs
    left_out = [run for run in runs if _never_began(run)] if len(begun) < len(runs) else []
    runs = begun
    by_value = monitored_metrics.ranked(
        monitored_metrics.apply_common_monitor(stored.on_shared_sources(runs), fallback)
    )
    original = comparability.originals(by_value)
    chosen = next(filter(None, map(get_objective_override, runs)), None)
    tested = rank_runs(
        [run for run in by_value if original[run] is run],
        by_evaluation=chosen is None or chosen == MonitoredMetric(SCORE.key, SCORE.mode),
    )
    places = {run: place for place, run in enumerate(dict.fromkeys(tested.order + by_value))}
    ranked = sorted(by_value, key=lambda run: places[original[run]])
    winner, names = ranked[0] if ranked[0].best else None, make_run_labels(ranked)
    warnings = [
        f"{names[run]} is a copy of {names[original[run]]}, and counts as the same run."
        for run in ranked
        if original[run] is not run
    ]
    if tested.mismatches:
        what = " and ".join(tested.mismatches)
        warnings.append(f"The losses are not comparable: these runs have different {what}.")
    if tested.margin and tested.overruled:
        warnings.append(
            f"{names[tested.overruled]} has the best reported value, but {names[ranked[0]]} has "
            f"the best {tested.margin.metric.key} on the examples that all the runs share."
        )
    states = {run: state for run in ranked if (state := power_state(run))}
    if len(set(states.values())) > 1:
        each = "; ".join(f"{names[run]} {state}" for run, state in states.items())
        warnings.append(f"The speeds are not comparable, since power states differ: {each}.")
    if winner and winner.best and (others := _ranked_otherwise(runs, winner.best.key)):
        warnings.append(
            f"All are ranked by {winner.best.key}, though some runs' own objective is "
            f"{' or '.join(others)}. --monitor chooses."
        )
    said = list(map(Advice, warnings))
    for run in ranked:
        if len(ranked) > 1 and (action := suggest_resume(run)):
            said.append(
                Advice.combine(f"{names[run]} was cut short, and may yet do better.", action)
            )
    if left_out:
        words = f"Left out: {format_count(len(left_out), 'run')} that ended before a first step."
        action = Action.from_arguments(
            "To delete one", "mlx_report", "clean", "--run", left_out[0].path
        )
        said.append(Advice.combine(words, action))
    return Comparison(ranked, winner, comparability.find_config_differences(ranked), said, tested)


def _never_began(run: StoredRun) -> bool:
    return run.status in ("failed", "crashed", "interrupted") and not run.summary.step


def _ranked_otherwise(runs: list[StoredRun], key: str) -> list[str]:
    own = {run.objective for run in runs if run.objective and run.best}
    by_loss = MonitoredMetric(key, "min").is_validation_loss
    return sorted({each.key for each in own if not (by_loss and each.is_validation_loss)} - {key})
