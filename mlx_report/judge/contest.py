"""The ranking of stored runs, and in words what keeps them from having one."""

import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ..core.metrics import OF_EVAL, VAL_NLL
from ..core.objective import Objective
from ..store.run import Run
from . import likeness, stored
from .measurement import Measurement, on_shared_examples
from .ranking import Entrant, Margin, Ranking, RankingOutcome, by_setting, rank, seeds_of


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in seed, the best first, with each seed's best reported value."""

    runs: list[Run]
    values: list[float]
    lost: list[Run]  # They gave no finite value.

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


@dataclass(frozen=True)
class Contest:
    """Of the runs with a best value. The leading setting comes first, and in it the best run.

    Attributes:
        margin: Of the `margins`, that to the closest rival.
        unlike: What makes the runs not comparable.
        unscored: The runs that have no scores by example.
        overruled: The leader by reported values, if the shared examples speak against it.
    """

    outcome: RankingOutcome
    order: list[Run]
    settings: list[Setting] = field(default_factory=list)
    margin: Margin[Run] | None = None
    margins: list[Margin[Run]] = field(default_factory=list)
    unlike: list[str] = field(default_factory=list)
    unscored: list[Run] = field(default_factory=list)
    overruled: Run | None = None

    @property
    def groups(self) -> list[list[Run]]:
        """The runs that differ only in seed, where there are several."""
        return [each.runs for each in self.settings if each.runs[1:]]

    @property
    def is_of_settings(self) -> bool:
        """Several were tried, and at least one of them with several seeds."""
        return len(self.settings) > 1 and any(
            each.values[1:] or each.lost for each in self.settings
        )


def contest(ranked: list[Run]) -> Contest:
    """Of their best weights. The runs are under one objective, the best value first."""
    bests = {run: best for run in ranked if (best := run.best)}
    objective = next((run.objective for run in bests), None)
    if len(bests) < 2 or objective is None:
        return Contest("unmeasured", list(bests))
    measured = dict.fromkeys(bests, Measurement(VAL_NLL))
    if metric := stored.metric_of(objective, bests):
        measured = {run: stored.measurement(run, metric, best.step) for run, best in bests.items()}
    lost = [run for run in ranked if run not in bests]
    return contest_of(measured, {run: best.value for run, best in bests.items()}, objective, lost)


def contest_of(
    measured: Mapping[Run, Measurement],
    reported: Mapping[Run, float],
    objective: Objective,
    lost: Sequence[Run] = (),
) -> Contest:
    """The order of the reported values stands, unless the measurements speak against it."""
    entrants, lost_of = {}, dict[Hashable, list[Run]]()
    for recipe, group in enumerate(likeness.seed_groups([*measured, *lost])):
        lost_of[recipe] = [run for run in group if run not in measured]
        for run in (run for run in group if run in measured):
            # A run that has another's seed and came out otherwise is no mere repeat.
            seed = likeness.seeds(run), f"{reported[run]:.3g}"
            entrants[run] = Entrant(
                who=run,
                measurement=measured[run],
                recipe=recipe,
                seed=seed,
                has_lost_seeds=bool(lost_of[recipe]),
                picked_from=run.journals.history().count_candidates(objective.key),
            )
    given = by_setting(list(entrants.values()), lambda each: objective.cost(reported[each.who]))
    unlike = _unlike(measured, objective)
    ranking = Ranking("not_comparable", [each.who for each in given])
    if not unlike:
        ranking = rank(given, keep_order=True)
    settings = []
    for own, same in groupby((entrants[run] for run in ranking.order), lambda each: each.recipe):
        members = list(same)
        values = [reported[each.who] for each in seeds_of(members)[0]]
        settings.append(Setting([each.who for each in members], values, lost_of[own]))
    return Contest(
        ranking.outcome,
        ranking.order,
        settings,
        ranking.margin,
        ranking.margins,
        unlike,
        unscored=[run for run in measured if not measured[run]],
        overruled=None if ranking.order[0] is given[0].who else given[0].who,
    )


def _unlike(measured: Mapping[Run, Measurement], objective: Objective) -> list[str]:
    """The examples' own scores decide where there are any, and otherwise the settings."""
    runs, measurements = list(measured), list(measured.values())
    metric, shared = stored.metric_of(objective, runs), on_shared_examples(measurements)
    is_scored, is_evaluated = all(measurements), objective.key in OF_EVAL
    is_by_token = (metric is None or metric.is_by_token) and (is_scored or objective.mode == "min")
    unlike = []
    share_little = not is_scored or 2 * len(shared[0]) < min(map(len, measurements))
    may_differ = share_little or any(each.goes_by_place for each in measurements)
    if may_differ and ((is_scored and is_evaluated) or likeness.have_different_data(runs)):
        unlike.append("held-out data" if is_evaluated else "validation data")
    if is_by_token and likeness.have_different_models(runs):
        unlike.append("models")
    settings = likeness.token_settings_that_differ(runs)
    if not shared[0]:
        return unlike + (settings if is_by_token else [])
    if len({each.scale for each in shared}) == 1:
        return unlike
    if metric is not None and metric.part == "reply":
        return [*unlike, "scorers or --max-tokens"]
    if not settings and "models" not in unlike:
        return [*unlike, "tokens for the same rows"]
    return unlike + settings
