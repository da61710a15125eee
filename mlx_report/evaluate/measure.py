"""What a model makes of held-out examples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..data.examples import Example
from ..store.results import Answer, ExampleLoss
from ..trainers.mlx_lm.scoring import Tally
from .scorers import Scorer


class Batching(NamedTuple):
    """As the training had it, so that whoever could train a model can measure it."""

    size: int
    max_length: int


class Subject(Protocol):
    """Anything that can be measured."""

    @property
    def tokenizer(self) -> Any: ...

    def tallies(self, examples: Sequence[Example], batching: Batching) -> list[Tally]:
        """Each example's sums over the tokens that it teaches."""

    def answers(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        """Greedy, and without the end token. One that did not stop has `max_tokens`."""


class Asking(NamedTuple):
    """How to put the examples' prompts to a model, and to score its answers."""

    scorer: Scorer
    max_tokens: int


class Reply(NamedTuple):
    """An answer that is not yet scored."""

    text: str
    stopped: bool


class Measured(NamedTuple):
    """`losses` are in the order of the file, and `answers` by line."""

    losses: list[ExampleLoss]
    answers: dict[int, Answer]

    @property
    def is_sound(self) -> bool:
        return all(math.isfinite(each.nll) for each in self.losses)


def measure(
    subject: Subject, examples: Sequence[Example], batching: Batching, asking: Asking | None = None
) -> Measured:
    """Spoiled weights are not asked. Raises UsageError if the scorer fails."""
    losses = map(Example.scored, examples, subject.tallies(examples, batching))
    measured = Measured(sorted(losses, key=lambda each: each.line), {})
    if asking is None or not measured.is_sound:
        return measured
    questions = [each for each in examples if each.is_question]
    prompts = [each.prompt_tokens(subject.tokenizer) for each in questions]
    for each, reply in zip(questions, ask(subject, prompts, asking.max_tokens), strict=True):
        score = asking.scorer.score(
            each.place,
            answer=reply.text,
            expected=each.expected,
            prompt=each.prompt,
            row=each.record,
        )
        measured.answers[each.line] = Answer(reply.text, reply.stopped, score)
    return measured


def ask(subject: Subject, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    """The part of measuring that needs no expected answer."""
    answers = subject.answers(prompts, max_tokens)
    return [Reply(subject.tokenizer.decode(tokens), len(tokens) < max_tokens) for tokens in answers]
