"""The ranking of stored runs, and in words what keeps them from having one."""

import statistics
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_report.analysis import comparability, stored
from mlx_report.analysis.measurement import Measurement, on_shared_examples
from mlx_report.analysis.ranking import (
    Entrant,
    Margin,
    Ranking,
    RankingOutcome,
    by_setting,
    rank,
    seeds_of,
)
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
    """Runs that differ only in seed, the best first, with each seed's best reported value."""

    runs: list[StoredRun]
    values: list[float]
    failed_runs: list[StoredRun]  # They gave no finite value.

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


@dataclass(frozen=True)
class RunRanking:
    """Of the runs with a best value. The leading setting comes first, and in it the best run.

    Attributes:
        margin: Of the `margins`, that to the closest rival.
        unlike: What makes the runs not comparable.
        unscored: The runs that have no scores by example.
        overruled: The leader by reported values, if the shared examples speak against it.
        weights: The leading weights, if the runs are ranked by `eval`'s results.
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
        """The runs that differ only in seed, where there are several."""
        return [each.runs for each in self.seed_groups if each.runs[1:]]

    @property
    def compares_seed_groups(self) -> bool:
        """Several were tried, and at least one of them with several seeds."""
        return len(self.seed_groups) > 1 and any(
            each.values[1:] or each.failed_runs for each in self.seed_groups
        )


def rank_runs(ranked: list[StoredRun], *, by_evaluation: bool) -> RunRanking:
    """Rank runs that are under one objective, and are given with the best value first.

    Args:
        by_evaluation: If `eval` has scored all on the same rows, rank them as it does.
    """
    bests = {run: best for run in ranked if (best := run.best)}
    objective = next((run.objective for run in bests), None)
    if len(bests) < 2 or objective is None:
        return RunRanking("unmeasured", list(bests))
    measured = dict.fromkeys(bests, Measurement(VAL_NLL))
    if metric := stored.metric_of(objective, bests):
        measured = {
            run: stored.read_measurement(run, metric, best.step) for run, best in bests.items()
        }
    entrants = {}
    lost: dict[Hashable, list[StoredRun]] = {}
    for number, group in enumerate(comparability.seed_groups(ranked)):
        lost[number] = [run for run in group if run not in bests]
        for run in filter(bests.__contains__, group):
            entrants[run] = Entrant(
                who=run,
                measurement=measured[run],
                training_config=number,
                # A run that has another's seed and came out otherwise is no mere repeat.
                seed=(comparability.seeds(run), f"{bests[run].value:.3g}"),
                has_lost_seeds=bool(lost[number]),
                picked_from=run.journals.history().count_candidates(objective.key),
            )
    given = by_setting(list(entrants.values()), lambda each: objective.cost(bests[each.who].value))
    unlike = _unlike(measured, objective, metric)
    ranking = Ranking("not_comparable", [entrant.who for entrant in given])
    weights = None
    evaluated = _rank_by_stored_evaluations(list(bests), unlike) if by_evaluation else None
    if evaluated is not None:
        weights, ranking = evaluated
        unlike = []
    elif not unlike:
        ranking = rank(given, keep_order=True)
    by_recipe: dict[Hashable, list[Entrant[StoredRun]]] = {}
    for run in ranking.order:
        by_recipe.setdefault(entrants[run].training_config, []).append(entrants[run])
    settings = [
        SeedGroup(
            runs=[entrant.who for entrant in members],
            values=[bests[entrant.who].value for entrant in seeds_of(members)[0]],
            failed_runs=lost[training_config],
        )
        for training_config, members in by_recipe.items()
    ]
    return RunRanking(
        outcome=ranking.outcome,
        order=ranking.order,
        seed_groups=settings,
        margin=ranking.margin,
        margins=ranking.margins,
        mismatches=unlike,
        unscored=[run for run in measured if not measured[run]],
        overruled=None if ranking.order[0] is given[0].who else given[0].who,
        weights=weights,
    )


def rank_evaluations(evaluations: Mapping[Weights, Evaluation]) -> Ranking[Weights]:
    """Rank evaluated weights, for `eval`, `ship` and `compare` alike.

    The task's score decides, and among equals the loss. Runs that differ only in their seed are
    ranked by their mean, and each run stands as the best of its weights.
    """
    owners = {weights: weights.run and weights.run.path.resolve() for weights in evaluations}
    runs = {owners[weights]: weights.run for weights in evaluations if weights.run}
    saves = Counter(owners.values())
    groups = comparability.seed_groups(list(runs.values()))
    recipes = {run.path.resolve(): number for number, group in enumerate(groups) for run in group}
    has_rivals = len(saves) > 1 or None in saves
    entrants = {}
    for weights, owner in owners.items():
        entrants[weights] = Entrant(
            who=weights,
            measurement=Measurement(NLL),
            training_config=recipes[owner] if owner and has_rivals else weights,
            seed=owner,
            picked_from=stored.count_checkpoint_candidates(weights, evaluations[weights])
            * (saves[owner] if owner and has_rivals else 1),
        )
    # Equal results must not be ranked by the order in which the paths were named.
    ranking = Ranking("unmeasured", sorted(evaluations, key=lambda weights: weights.file.resolve()))
    for metric in (NLL, ANSWER_BITS, PREFERRED, SCORE):
        measured = [
            replace(entrants[weights], measurement=evaluations[weights].measure(metric))
            for weights in ranking.order
        ]
        ranked = rank([entrant for entrant in measured if entrant.measurement])
        if ranked.order:
            ranking = replace(ranked, order=list(dict.fromkeys(ranked.order + ranking.order)))
    return ranking


def _rank_by_stored_evaluations(
    runs: list[StoredRun], unlike: list[str]
) -> tuple[Weights, Ranking[StoredRun]] | None:
    """Return the leading weights and the runs' ranking, if all have results that compare."""
    if not all(run.journals.history().evaluations.sources("loss") for run in runs):
        return None
    evaluations = {}
    for run in runs:
        result = find_result_weights(run)
        if result is None or stored.read_evaluation(run, result.step) is None:
            return None
        for weights in (result, *stored.find_evaluated_checkpoints(result)):
            if evaluation := stored.read_evaluation(run, weights.step):
                evaluations[weights] = evaluation
    ranking = rank_evaluations(evaluations)
    if ranking.margin is None:
        return None
    metric = ranking.margin.metric
    run_of = {weights: weights.run for weights in ranking.order if weights.run}
    measured = {run_of[w]: evaluations[w].measure(metric) for w in reversed(run_of)}
    if not all(measured.values()) or _unlike(
        measured, MonitoredMetric(SCORE.key, SCORE.mode), metric
    ):
        return None
    if unlike and metric is not SCORE:
        return None
    margins: list[Any] = ranking.margins
    margins = [replace(margin, runner_up=run_of[margin.runner_up]) for margin in margins]
    order = list(dict.fromkeys(run_of.values()))
    return ranking.order[0], Ranking(ranking.outcome, order, margins)


def _unlike(
    measured: Mapping[StoredRun, Measurement], objective: MonitoredMetric, metric: Metric | None
) -> list[str]:
    """The examples' own scores decide where there are any, and otherwise the settings."""
    runs, measurements = list(measured), list(measured.values())
    shared = on_shared_examples(measurements)
    is_scored, is_evaluated = all(measurements), objective.key in EVAL_METRICS
    depends_on_tokenizer = (metric is None or metric.depends_on_tokenizer) and (
        is_scored or objective.mode == "min"
    )
    unlike = []
    share_little = not is_scored or 2 * len(shared[0]) < min(map(len, measurements))
    may_differ = share_little or any(each.goes_by_place for each in measurements)
    if may_differ and ((is_scored and is_evaluated) or comparability.have_different_data(runs)):
        unlike.append("held-out data" if is_evaluated else "validation data")
    if depends_on_tokenizer and comparability.have_different_models(runs):
        unlike.append("models")
    settings = comparability.token_settings_that_differ(runs)
    if not shared[0]:
        return unlike + (settings if depends_on_tokenizer else [])
    if len({each.scale for each in shared}) == 1:
        return unlike
    if metric is not None and metric.part == "reply":
        return [*unlike, "scorers or --max-tokens"]
    if not settings and "models" not in unlike:
        return [*unlike, "tokens for the same rows"]
    return unlike + settings
