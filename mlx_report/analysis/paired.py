"""A metric taken apart by example, so that two models can be set side by side on each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..store.examples import KEYS, Answer, ExampleLoss, Losses, Question, Task, read_results
from ..store.run import Run
from .intervals import Difference


class Part(NamedTuple):
    """An example's part in a metric, which is the sum of the totals over that of the weights."""

    total: float
    weight: float
    form: object  # Two parts measure the same thing only if this is equal.
    leaked: bool = False
    copies: int = 1


Parts = dict[str, Part]  # by example id

TESTED_KEYS = (*KEYS["validation"], *KEYS["loss"], *KEYS["task"])


def _nll(each: ExampleLoss) -> Part:
    return Part(each.nll, each.tokens, each.form, each.leaked)


def _token_accuracy(each: ExampleLoss) -> Part:
    return Part(each.correct, each.tokens, each.form, each.leaked)


def _bits_per_byte(each: ExampleLoss) -> Part:
    return Part(each.nll / math.log(2), each.size, each.size, each.leaked)


_PART_IN = {
    "val_nll": _nll,
    "val_token_accuracy": _token_accuracy,
    "eval/nll": _nll,
    "eval/token_accuracy": _token_accuracy,
    "eval/bits_per_byte": _bits_per_byte,
}


def measured_as(key: str) -> str:
    """The metric whose parts stand in for a key's. They have no padding to give `val_loss`."""
    return "val_nll" if key in ("val_loss", "val_perplexity") else key


def loss_parts(key: str, examples: Iterable[ExampleLoss]) -> Parts:
    part_of = _PART_IN[measured_as(key)]
    return _by_id([(each.id, part_of(each)) for each in examples])


def task_parts(key: str, task: Task, answer: Callable[[Question], Answer]) -> Parts:
    def part(question: Question) -> Part:
        given = answer(question)
        total = given.score if key == "eval/score" else not given.stopped
        return Part(total, 1, (task.scorer, task.scorer_version, task.max_tokens), question.leaked)

    return _by_id([(each.id, part(each)) for each in task.questions])


def _by_id(parts: list[tuple[str, Part]]) -> Parts:
    """A row that is there twice counts twice, but is one piece of evidence."""
    copies: dict[str, list[Part]] = defaultdict(list)
    for each, part in parts:
        if part.weight:
            copies[each].append(part)
    return {
        each: same[0]._replace(total=sum(part.total for part in same) / len(same), copies=len(same))
        for each, same in copies.items()
    }


def stored_parts(run: Run, key: str, step: int) -> Parts:
    """Empty if the run does not have the key by example."""
    kind = next((kind for kind, keys in KEYS.items() if key in keys), "")
    scored = run.journals.history().scored[kind].get(step)
    if kind == "task" and (task := read_results(run.path, scored, Task)):
        return task_parts(key, task, lambda question: question.tuned)
    if kind in ("validation", "loss") and (losses := read_results(run.path, scored, Losses)):
        return loss_parts(key, losses.tuned)
    return {}


def mean(parts: Parts) -> float:
    weight = sum(part.weight * part.copies for part in parts.values())
    return sum(part.total * part.copies for part in parts.values()) / weight if weight else math.nan


def mean_of(key: str, examples: Iterable[ExampleLoss]) -> float:
    return mean(loss_parts(key, examples))


def shared(*models: Parts) -> list[Parts]:
    """Each model's parts of the examples that all of them were scored on, in one order."""
    ids = [each for each in models[0] if all(each in parts for parts in models)]
    copies = {each: min(parts[each].copies for parts in models) for each in ids}
    return [{each: parts[each]._replace(copies=copies[each]) for each in ids} for parts in models]


def averaged(models: Sequence[Parts]) -> Parts:
    """The mean of models that have the same examples."""
    return {
        each: part._replace(total=sum(parts[each].total for parts in models) / len(models))
        for each, part in models[0].items()
    }


def difference(first: Parts, second: Parts) -> Difference:
    """The first minus the second. They have the same examples, in the same order."""
    table = [
        (one.total, other.total, one.weight, one.copies)
        for one, other in zip(first.values(), second.values(), strict=True)
    ]
    ones, others, weights, copies = np.array(table, float).T
    if np.isin([ones, others], (0, 1)).all() and (weights * copies == 1).all():
        return Difference.of_right_or_wrong(ones - others)
    return Difference.of((ones - others) * copies, weights * copies)
