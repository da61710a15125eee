"""Whether the leader of several runs really leads."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

from ..core.objective import Objective
from ..store.run import Run
from . import likeness, paired
from .intervals import ALPHA, ENOUGH_EXAMPLES, Interval

Outcome = Literal["win", "tie", "not_comparable", "unmeasured"]

_ACROSS_MODELS = ("eval/score", "eval/unfinished", "eval/bits_per_byte")


@dataclass(frozen=True)
class Margin:
    """The leader's `key` minus that of its closest rival, on the examples that all runs share."""

    key: str
    rival: Run
    value: float
    interval: Interval
    examples: int
    leaked: int
    to_settle: int | None  # examples; None if no number of them would do
    seeds_count: bool  # Some runs were repeated with other seeds, and the interval allows for it.

    @property
    def has_too_few(self) -> bool:
        return self.examples < ENOUGH_EXAMPLES


@dataclass(frozen=True)
class Contest:
    """`order` has the runs with a best value, the leader first.

    Attributes:
        unlike: What makes the runs not comparable.
        unscored: The runs that have no scores by example.
        groups: The runs that differ only in seed, where there are several.
    """

    outcome: Outcome
    order: list[Run]
    margin: Margin | None = None
    unlike: list[str] = field(default_factory=list)
    unscored: list[Run] = field(default_factory=list)
    groups: list[list[Run]] = field(default_factory=list)


def contest(ranked: list[Run]) -> Contest:
    """The runs are under one objective, the best value first."""
    stored = {run: paired.stored_parts(run, *_best(run)) for run in ranked if run.best}
    runs = list(stored)
    if len(runs) < 2 or (objective := runs[0].objective) is None:
        return Contest("unmeasured", runs)
    groups = [group for group in likeness.seed_groups(runs) if group[1:]]
    unscored = [run for run in runs if not stored[run]]
    parts = dict(zip(runs, paired.shared(*stored.values()), strict=True))
    if unlike := _unlike(stored, parts, objective):
        return Contest("not_comparable", runs, unlike=unlike, groups=groups)
    if not parts[runs[0]]:
        return Contest("unmeasured", runs, unscored=unscored, groups=groups)

    sign = objective.cost(1.0)
    margin = _margin(runs, parts, objective)
    is_beaten = min(sign * end for end in margin.interval) > 0
    if is_beaten or any(len(parts[run]) < len(stored[run]) for run in runs):
        runs = sorted(runs, key=lambda run: sign * paired.mean(parts[run]))
        margin = _margin(runs, parts, objective)
    is_one_recipe = len(groups) == 1 and len(groups[0]) == len(runs)
    wins = max(sign * end for end in margin.interval) < 0 and not is_one_recipe
    return Contest("win" if wins else "tie", runs, margin, groups=groups)


def _best(run: Run) -> tuple[str, int]:
    assert run.best is not None
    return run.best.key, run.best.step


def _unlike(
    stored: dict[Run, paired.Parts], shared: dict[Run, paired.Parts], objective: Objective
) -> list[str]:
    """The examples' own scores decide where there are any, and otherwise the settings."""
    runs, is_evaluated = list(stored), objective.key.startswith("eval/")
    is_scored, fewest = all(stored.values()), min(map(len, stored.values()))
    by_token = objective.key not in _ACROSS_MODELS and (is_scored or objective.mode == "min")
    unlike = []
    share_little = not is_scored or 2 * len(shared[runs[0]]) < fewest
    if share_little and ((is_scored and is_evaluated) or likeness.have_different_data(runs)):
        unlike.append("held-out data" if is_evaluated else "validation data")
    if by_token and likeness.have_different_models(runs):
        unlike.append("models")
    settings = likeness.token_settings_that_differ(runs)
    if not shared[runs[0]]:
        return unlike + (settings if by_token else [])
    if len({tuple(part.form for part in parts.values()) for parts in shared.values()}) > 1:
        if objective.key in ("eval/score", "eval/unfinished"):
            return [*unlike, "scorers or --max-tokens"]
        return unlike + (settings or ([] if "models" in unlike else ["tokens for the same rows"]))
    return unlike


def _margin(runs: list[Run], parts: dict[Run, paired.Parts], objective: Objective) -> Margin:
    """Each group of seeds stands as its mean. Bonferroni's rule allows for the number of rivals."""
    groups = likeness.seed_groups(runs)
    if len(groups) == 1:
        groups = [[run] for run in runs]
    # A repeat with the same seed says nothing of luck.
    groups = [
        list({run.recipe.seed: run for run in reversed(group)}.values())[::-1] for group in groups
    ]
    degrees = sum(len(group) - 1 for group in groups)
    squares = sum(
        len(group) * statistics.pvariance([paired.mean(parts[run]) for run in group])
        for group in groups
    )
    leader, *rivals = (paired.averaged([parts[run] for run in group]) for group in groups)
    alpha, margins = ALPHA / len(rivals), []
    for group, rival in zip(groups[1:], rivals, strict=True):
        seed_variance = squares / max(degrees, 1) * (1 / len(groups[0]) + 1 / len(group))
        difference = paired.difference(leader, rival).with_seeds(seed_variance, degrees)
        margins.append(
            Margin(
                paired.measured_as(objective.key),
                group[0],
                difference.value,
                difference.interval(alpha),
                difference.examples,
                sum(part.leaked for part in leader.values()),
                difference.examples_to_settle(alpha),
                seeds_count=degrees > 0,
            )
        )
    sign = objective.cost(1.0)
    beaten_by = [each for each in margins if min(sign * end for end in each.interval) > 0]
    return max(beaten_by or margins, key=lambda each: max(sign * end for end in each.interval))
