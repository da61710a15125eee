"""Ranking stored runs and evaluated weights, and explaining why some cannot be compared."""

import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_report.analysis import comparability, stored_results
from mlx_report.analysis.measurement import Measurement, restrict_to_shared_examples
from mlx_report.analysis.ranking import (
    Margin,
    Ranking,
    RankingEntry,
    RankingOutcome,
    group_seeds,
    rank_entries,
    sort_by_config_mean,
)
from mlx_report.analysis.trials import is_paused, rank_trials
from mlx_report.analysis.verdict import Evaluation
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_result_weights
from mlx_report.utils.metrics import (
    ANSWER_BITS,
    EVAL_METRICS,
    NLL,
    PREFERRED,
    SCORE,
    VAL_NLL,
    Metric,
    MonitoredMetric,
)


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed.

    Attributes:
        runs: The runs that have a best value, best first.
        values: The best reported value of each seed.
        failed_runs: The runs that gave no finite value.
    """

    runs: list[StoredRun]
    values: list[float]
    failed_runs: list[StoredRun]

    @property
    def mean(self) -> float:
        """The mean of the seeds' best values."""
        return statistics.fmean(self.values)


@dataclass(frozen=True)
class RunRanking:
    """The ranking of the runs that have a best value.

    Attributes:
        order: The runs, with the best config first, and within a config the best run first.
        seed_groups: The runs of each config, in the same order.
        margin: The leader's margin over the closest runner-up.
        margins: Its margin over each other config.
        mismatches: The differences that make the runs not comparable, such as "models".
        unscored: The runs that have no per-example scores.
        overruled: The run with the best reported value, if the shared examples favour another.
        weights: The leading weights, if the runs are ranked by the results of `eval`.
    """

    outcome: RankingOutcome
    order: list[StoredRun]
    seed_groups: list[SeedGroup] = field(default_factory=list)
    margin: Margin[StoredRun] | None = None
    margins: list[Margin[StoredRun]] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    unscored: list[StoredRun] = field(default_factory=list)
    overruled: StoredRun | None = None
    weights: Weights | None = None

    @property
    def repeated_runs(self) -> list[list[StoredRun]]:
        """The runs of each config that was run more than once."""
        return [group.runs for group in self.seed_groups if len(group.runs) > 1]

    @property
    def compares_seed_groups(self) -> bool:
        """Whether several configs were tried, and at least one of them with several seeds."""
        if len(self.seed_groups) < 2:
            return False
        return any(len(group.values) > 1 or group.failed_runs for group in self.seed_groups)


def rank_runs(runs: list[StoredRun], *, by_evaluation: bool) -> RunRanking:
    """Rank runs by their best step, and test whether the leader's lead is significant.

    Args:
        runs: Runs that monitor the same metric, sorted with the best reported value first.
        by_evaluation: If `eval` has scored all the runs on the same rows, rank them as it does.
    """
    best_values = {run: run.best.value for run in runs if run.best}
    monitor = next((run.objective for run in best_values), None)
    if len(best_values) < 2 or monitor is None:
        return RunRanking("unmeasured", list(best_values))
    metric = stored_results.find_per_example_metric(monitor, best_values)
    measurements = {run: _measure_best_step(run, metric) for run in best_values}
    has_paused_runs = any(map(is_paused, best_values))
    # A mean over seeds would mix the values of runs that have trained for different lengths.
    groups = [[run] for run in runs] if has_paused_runs else comparability.group_by_config(runs)
    entries, failed_runs = _make_run_entries(groups, measurements, best_values, monitor)
    by_reported_value = sort_by_config_mean(
        list(entries.values()), lambda entry: monitor.cost(best_values[entry.model])
    )
    mismatches = _find_mismatches(measurements, monitor, metric)

    evaluated = None
    if by_evaluation and not has_paused_runs:
        evaluated = _rank_by_stored_evaluations(list(best_values), mismatches)
    weights = None
    if evaluated is not None:
        weights, ranking = evaluated
        mismatches = []
    elif mismatches:
        ranking = Ranking("not_comparable", [entry.model for entry in by_reported_value])
    elif has_paused_runs:
        ranking = rank_trials(list(best_values), monitor, metric)
    else:
        ranking = rank_entries(by_reported_value, keep_order=True)

    reported_leader = ranking.order[0] if has_paused_runs else by_reported_value[0].model
    ranked_entries = [entries[run] for run in ranking.order]
    return RunRanking(
        outcome=ranking.outcome,
        order=ranking.order,
        seed_groups=_make_seed_groups(ranked_entries, best_values, failed_runs),
        margin=ranking.margin,
        margins=ranking.margins,
        mismatches=mismatches,
        unscored=[run for run, measurement in measurements.items() if not measurement],
        overruled=None if ranking.order[0] is reported_leader else reported_leader,
        weights=weights,
    )


def _measure_best_step(run: StoredRun, metric: Metric | None) -> Measurement:
    """Read the per-example scores of the run's best step. They are empty without a metric."""
    if metric is None or run.best is None:
        return Measurement(VAL_NLL)
    return stored_results.read_measurement(run, metric, run.best.step)


def _make_run_entries(
    groups: Sequence[Sequence[StoredRun]],
    measurements: Mapping[StoredRun, Measurement],
    best_values: Mapping[StoredRun, float],
    monitor: MonitoredMetric,
) -> tuple[dict[StoredRun, RankingEntry[StoredRun]], dict[Hashable, list[StoredRun]]]:
    """Return an entry for each run that has a best value, and the other runs by config key."""
    entries = {}
    failed_runs: dict[Hashable, list[StoredRun]] = {}
    for config_key, group in enumerate(groups):
        failed_runs[config_key] = [run for run in group if run not in best_values]
        for run in group:
            if run not in best_values:
                continue
            entries[run] = RankingEntry(
                model=run,
                measurement=measurements[run],
                config_key=config_key,
                # A run with another run's seed but a different result is not a mere repeat.
                seed=(comparability.get_seeds(run), f"{best_values[run]:.3g}"),
                has_failed_seeds=bool(failed_runs[config_key]),
                picked_from=run.journals.history().count_candidates(monitor.key),
            )
    return entries, failed_runs


def _make_seed_groups(
    entries: list[RankingEntry[StoredRun]],
    best_values: Mapping[StoredRun, float],
    failed_runs: Mapping[Hashable, list[StoredRun]],
) -> list[SeedGroup]:
    """Group ranked entries by their config, keeping their order."""
    entries_by_config: dict[Hashable, list[RankingEntry[StoredRun]]] = {}
    for entry in entries:
        entries_by_config.setdefault(entry.config_key, []).append(entry)
    return [
        SeedGroup(
            runs=[entry.model for entry in members],
            values=[best_values[entry.model] for entry in group_seeds(members)[0]],
            failed_runs=failed_runs[config_key],
        )
        for config_key, members in entries_by_config.items()
    ]


def rank_evaluations(evaluations: Mapping[Weights, Evaluation]) -> Ranking[Weights]:
    """Rank evaluated weights, for `eval`, `ship` and `compare` alike.

    The task's score decides. Ties go by preference accuracy, then answer loss, then total loss.
    Runs that differ only in their seed are ranked by their mean, and each run is represented by
    its best weights.
    """
    entries = _make_weights_entries(evaluations)
    # Equal results must not be ranked by the order in which the paths were named.
    ranking = Ranking("unmeasured", sorted(evaluations, key=lambda weights: weights.file.resolve()))
    # The sort is stable, so the last metric decides and the earlier ones break its ties.
    for metric in (NLL, ANSWER_BITS, PREFERRED, SCORE):
        measured = [
            replace(entries[weights], measurement=evaluations[weights].measure(metric))
            for weights in ranking.order
        ]
        by_metric = rank_entries([entry for entry in measured if entry.measurement])
        if by_metric.order:
            order = list(dict.fromkeys(by_metric.order + ranking.order))
            ranking = replace(by_metric, order=order)
    return ranking


def _make_weights_entries(
    evaluations: Mapping[Weights, Evaluation],
) -> dict[Weights, RankingEntry[Weights]]:
    """Return a ranking entry for each set of weights, with its measurement still empty.

    If all the weights are from one run, they compete with each other. Otherwise each run is one
    seed of its config, and its weights are the checkpoints that its best was picked from.
    """
    run_paths = {
        weights: weights.run.path.resolve() if weights.run else None for weights in evaluations
    }
    runs = {run_paths[weights]: weights.run for weights in evaluations if weights.run}
    weights_per_run = Counter(run_paths.values())
    groups = comparability.group_by_config(list(runs.values()))
    config_keys = {run.path.resolve(): key for key, group in enumerate(groups) for run in group}
    entries = {}
    for weights, run_path in run_paths.items():
        config_key: Hashable = weights
        picked_from = stored_results.count_checkpoint_candidates(weights, evaluations[weights])
        if run_path is not None and len(weights_per_run) > 1:
            config_key = config_keys[run_path]
            picked_from *= weights_per_run[run_path]
        entries[weights] = RankingEntry(
            model=weights,
            measurement=Measurement(NLL),
            config_key=config_key,
            seed=run_path,
            picked_from=picked_from,
        )
    return entries


def _rank_by_stored_evaluations(
    runs: list[StoredRun], validation_mismatches: list[str]
) -> tuple[Weights, Ranking[StoredRun]] | None:
    """Rank runs by the stored results of `eval`, and return the leading weights too.

    Returns:
        None unless all the runs have results that can be compared.
    """
    evaluations = _read_all_evaluations(runs)
    if evaluations is None:
        return None
    ranking = rank_evaluations(evaluations)
    if ranking.margin is None:
        return None
    metric = ranking.margin.metric
    run_by_weights = {weights: weights.run for weights in ranking.order if weights.run}
    # In reverse, so that each run ends up with the measurement of its best weights.
    measurements = {
        run: evaluations[weights].measure(metric)
        for weights, run in reversed(run_by_weights.items())
    }
    if not all(measurements.values()):
        return None
    if _find_mismatches(measurements, MonitoredMetric(SCORE.key, SCORE.mode), metric):
        return None
    if validation_mismatches and metric is not SCORE:
        return None
    margins: list[Any] = ranking.margins
    margins = [replace(margin, runner_up=run_by_weights[margin.runner_up]) for margin in margins]
    order = list(dict.fromkeys(run_by_weights.values()))
    return ranking.order[0], Ranking(ranking.outcome, order, margins)


def _read_all_evaluations(runs: list[StoredRun]) -> dict[Weights, Evaluation] | None:
    """Read the `eval` results of the runs' weights, or None if a run's main weights have none."""
    if not all(run.journals.history().evaluations.sources("loss") for run in runs):
        return None
    evaluations = {}
    for run in runs:
        main_weights = find_result_weights(run)
        if main_weights is None or stored_results.read_evaluation(run, main_weights.step) is None:
            return None
        for weights in (main_weights, *stored_results.find_evaluated_checkpoints(main_weights)):
            if evaluation := stored_results.read_evaluation(run, weights.step):
                evaluations[weights] = evaluation
    return evaluations


def _find_mismatches(
    measurements_by_run: Mapping[StoredRun, Measurement],
    monitor: MonitoredMetric,
    metric: Metric | None,
) -> list[str]:
    """Name the differences that make the runs' values not comparable, such as "models".

    The per-example scores decide where there are any, and otherwise the settings do.
    """
    runs = list(measurements_by_run)
    measurements = list(measurements_by_run.values())
    shared = restrict_to_shared_examples(measurements)
    all_scored = all(measurements)
    is_eval_metric = monitor.key in EVAL_METRICS
    depends_on_tokenizer = (metric is None or metric.depends_on_tokenizer) and (
        all_scored or monitor.mode == "min"
    )
    mismatches = []
    may_differ = _may_have_different_examples(measurements, shared_count=len(shared[0]))
    if may_differ and ((all_scored and is_eval_metric) or comparability.have_different_data(runs)):
        mismatches.append("held-out data" if is_eval_metric else "validation data")
    if depends_on_tokenizer and comparability.have_different_models(runs):
        mismatches.append("models")
    token_mismatches = comparability.describe_token_mismatches(runs)
    if not shared[0]:
        return mismatches + token_mismatches if depends_on_tokenizer else mismatches
    if len({measurement.scale for measurement in shared}) == 1:
        return mismatches
    if metric is not None and metric.part == "reply":
        return [*mismatches, "scorers or --max-tokens"]
    if not token_mismatches and "models" not in mismatches:
        return [*mismatches, "tokens for the same rows"]
    return mismatches + token_mismatches


def _may_have_different_examples(measurements: list[Measurement], shared_count: int) -> bool:
    """Return True unless real ids show that half or more of the smallest measurement is shared."""
    if not all(measurements) or 2 * shared_count < min(map(len, measurements)):
        return True
    return any(measurement.has_positional_ids for measurement in measurements)
