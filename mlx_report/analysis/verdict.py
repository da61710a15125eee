"""Whether training made the model better than it was."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from ..core.objective import Mode
from ..store.examples import Drift, Losses, Task, read_results
from ..store.run import Run
from . import paired
from .intervals import ENOUGH_EXAMPLES, Interval

Outcome = Literal["better", "tie", "worse"]


@dataclass(frozen=True)
class Verdict:
    """Trained weights against those that they started from. `interval` is of `best - start`."""

    outcome: Outcome
    examples: int
    start: float
    best: float
    interval: Interval
    leaked: int
    step: int | None

    @classmethod
    def of(
        cls, start: paired.Parts, best: paired.Parts, mode: Mode, step: int | None = None
    ) -> Self | None:
        """None if the two have no example in common."""
        start, best = paired.shared(start, best)
        if not start:
            return None
        means = paired.mean(start), paired.mean(best)
        # Spoiled weights have an infinite loss and no spread, so their interval is a point.
        interval = Interval(means[1] - means[0], means[1] - means[0])
        if math.isfinite(interval.low):
            interval = paired.difference(best, start).interval()
        low, high = interval if mode == "min" else (-interval.high, -interval.low)
        outcome: Outcome = "better" if high < 0 else "worse" if low > 0 else "tie"
        leaked = sum(part.leaked for part in best.values())
        return cls(outcome, len(start), *means, interval, leaked, step)

    @classmethod
    def on_losses(cls, losses: Losses, step: int | None = None) -> Self | None:
        """By token or, if the two models have different tokens, by byte."""
        key = "eval/nll" if losses.share_their_tokens else "eval/bits_per_byte"
        base, tuned = (paired.loss_parts(key, side) for side in (losses.base, losses.tuned))
        return cls.of(base, tuned, "min", step)

    @classmethod
    def on_task(cls, task: Task, step: int | None = None) -> Self | None:
        base = paired.task_parts("eval/score", task, lambda question: question.base)
        tuned = paired.task_parts("eval/score", task, lambda question: question.tuned)
        return cls.of(base, tuned, "max", step)

    @property
    def has_too_few(self) -> bool:
        return self.examples < ENOUGH_EXAMPLES


def verdict(run: Run) -> Verdict | None:
    """By the validation loss without padding. None if the run does not have it by example.

    If the best weights are the starting ones, it is about the best of the others.
    """
    history = run.journals.history()
    trained = {step for step in history.scored["validation"] if step > 0}
    curve = history.comparable("val_loss").finite()
    by_loss = curve.steps[curve.values.argsort(kind="stable")].tolist()
    preferred = [run.best.step] if run.best else []
    if (step := next((each for each in preferred + by_loss if each in trained), None)) is None:
        return None
    start, best = (paired.stored_parts(run, "val_nll", each) for each in (0, step))
    return Verdict.of(start, best, "min", step)


def has_prompts(run: Run) -> bool:
    """Whether its validation rows can be asked and answered, which plain text cannot."""
    start = read_results(run.path, run.journals.history().scored["validation"].get(0), Losses)
    return start is not None and not start.is_plain_text


@dataclass(frozen=True)
class Evaluation:
    """What `mlx_report eval` found of one set of weights."""

    step: int | None
    losses: Losses | None
    task: Task | None = None
    drift: Drift | None = None

    @property
    def by_loss(self) -> Verdict | None:
        return Verdict.on_losses(self.losses, self.step) if self.losses else None

    @property
    def by_task(self) -> Verdict | None:
        return Verdict.on_task(self.task, self.step) if self.task else None

    def figures(self) -> dict[str, float]:
        """By the keys that they are reported under."""
        figures: dict[str, float] = {}
        if self.losses:
            keys = ("eval/nll", "eval/token_accuracy", "eval/bits_per_byte")
            figures |= {key: paired.mean_of(key, self.losses.tuned) for key in keys}
        for key in ("eval/score", "eval/unfinished"):
            if self.task:
                figures[key] = paired.mean(paired.task_parts(key, self.task, lambda q: q.tuned))
        if self.drift:
            tokens = sum(each.tokens for each in self.drift.prompts)
            figures["eval/drift"] = sum(each.divergence for each in self.drift.prompts) / tokens
        return figures


def evaluation(run: Run) -> Evaluation | None:
    """That of the run's best weights or, if they have had none, of the latest weights that have."""
    scored = run.journals.history().scored
    if not scored["loss"]:
        return None
    step = run.best.step if run.best and run.best.step in scored["loss"] else max(scored["loss"])
    return Evaluation(
        step,
        read_results(run.path, scored["loss"].get(step), Losses),
        read_results(run.path, scored["task"].get(step), Task),
        read_results(run.path, scored["drift"].get(step), Drift),
    )
