"""The ranking of stored runs, and in words what keeps them from having one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.metrics import OF_EVAL, VAL_NLL
from ..core.objective import Objective
from ..store.run import Run
from . import likeness, stored
from .measurement import Measurement, on_shared_examples
from .ranking import Entrant, Margin, RankingOutcome, rank


@dataclass(frozen=True)
class Contest:
    """`order` has the runs with a best value, the leader first.

    Attributes:
        unlike: What makes the runs not comparable.
        unscored: The runs that have no scores by example.
        groups: The runs that differ only in seed, where there are several.
    """

    outcome: RankingOutcome
    order: list[Run]
    margin: Margin[Run] | None = None
    unlike: list[str] = field(default_factory=list)
    unscored: list[Run] = field(default_factory=list)
    groups: list[list[Run]] = field(default_factory=list)


def contest(ranked: list[Run]) -> Contest:
    """Of their best weights. The runs are under one objective, the best value first."""
    bests = {run: best for run in ranked if (best := run.best)}
    objective = next((run.objective for run in bests), None)
    if len(bests) < 2 or objective is None:
        return Contest("unmeasured", list(bests))
    metric = stored.metric_of(objective, bests)
    if metric is None:
        return contest_of(dict.fromkeys(bests, Measurement(VAL_NLL)), objective)
    measured = {run: stored.measurement(run, metric, best.step) for run, best in bests.items()}
    return contest_of(measured, objective)


def contest_of(measured: Mapping[Run, Measurement], objective: Objective) -> Contest:
    """The runs' order stands unless their measurements speak against it."""
    runs = list(measured)
    recipes = likeness.seed_groups(runs)
    groups = [group for group in recipes if group[1:]]
    if unlike := _unlike(measured, objective):
        return Contest("not_comparable", runs, unlike=unlike, groups=groups)
    recipe_of = {run: number for number, group in enumerate(recipes) for run in group}
    entrants = [Entrant(run, measured[run], recipe_of[run], run.recipe.seed) for run in runs]
    ranking = rank(entrants, keep_order=True)
    unscored = [run for run in runs if not measured[run]]
    return Contest(ranking.outcome, ranking.order, ranking.margin, [], unscored, groups)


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
