"""What a model makes of held-out examples."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ..data.examples import Example
from ..data.template import Template
from ..store.results import ExampleLoss
from ..trainers.mlx_lm.prefixes import MOST_AT_ONCE
from ..trainers.mlx_lm.scoring import Encoded, Tallies
from .replies import Reply, read_reply

_MOST_PROMPTS = 32
_NARROWEST = 32  # tokens, to which mlx-lm pads a batch
_LEAST_CACHE = 256  # tokens, which mlx-lm sets aside for even the shortest prompt
_CACHED_FOR_ONE_TRAINED = 8  # A token in a cache takes far less memory than one in a step.
_PROMPT_END = 12  # tokens, enough for a marker


class Batching(NamedTuple):
    """As the training had it, so that whoever could train a model can measure it.

    Attributes:
        widest: The tokens in a batch of the longest rows, if they are known.
    """

    size: int
    max_length: int
    widest: int | None = None

    def with_rows_up_to(self, tokens: int) -> "Batching":
        return self._replace(widest=self.size * max(tokens, _NARROWEST))

    def for_longer_rows(self, tokens: int) -> "Batching":
        """No more tokens in a batch than in the widest, since that fits."""
        size = self.widest // tokens if self.widest else self.size
        return self._replace(size=max(min(size, self.size), 1))

    @property
    def at_once(self) -> int:
        """How many tokens of a long prompt go through the model in one pass."""
        return min(self.widest or MOST_AT_ONCE, MOST_AT_ONCE)

    def prompts_at_once(self, tokens: int) -> int:
        """Of that length, with their answers."""
        most = min(self.size * self.max_length // tokens, _MOST_PROMPTS)
        if self.widest:
            most = min(most, _CACHED_FOR_ONE_TRAINED * self.widest // max(tokens, _LEAST_CACHE))
        return max(most, 1)


class Subject(Protocol):
    """A model in MLX, loaded or in training. `job` names the work, for whoever waits."""

    def tallies(self, rows: Sequence[Encoded], batching: Batching, job: str) -> list[Tallies]:
        """Each row's sums over the tokens that it teaches, and over its answer's."""

    def answers(
        self,
        prompts: list[list[int]],
        stops: Collection[int],
        max_tokens: int,
        batching: Batching,
        job: str,
    ) -> list[list[int]]:
        """Greedy, and without the end token. One that did not stop has `max_tokens`."""


def losses_of(
    subject: Subject, examples: Sequence[Example], batching: Batching, job: str = "loss"
) -> list[ExampleLoss]:
    """In the order of the file."""
    tallies = subject.tallies([each.encoded for each in examples], batching, job)
    losses = list(map(Example.scored, examples, tallies))
    if rivals := {at: each.rival for at, each in enumerate(examples) if each.rival}:
        encoded = [each.encoded for each in rivals.values()]
        for at, found in zip(rivals, subject.tallies(encoded, batching, job), strict=True):
            losses[at] = replace(losses[at], rejected=rivals[at].scored(found).answer)
    return sorted(losses, key=lambda each: each.line)


def replies_of(
    subject: Subject,
    questions: Sequence[Example],
    template: Template,
    max_tokens: int,
    batching: Batching,
    options: dict[str, Any] | None = None,
    job: str = "answers",
) -> list[Reply]:
    """The prompts are as in training, unless there are `options` for the chat template."""
    prompts = [
        each.prompt_tokens
        if options is None or each.row.text is not None
        else template.asking(each.row.asked, each.row.tools, **options)
        for each in questions
    ]
    answers = subject.answers(prompts, template.stops, max_tokens, batching, job) if prompts else []
    decode = template.tokenizer.decode
    return [
        read_reply(
            decode(answer),
            len(answer) < max_tokens,
            template,
            decode(prompt[-_PROMPT_END:]),
            question.row.tools,
        )
        for question, prompt, answer in zip(questions, prompts, answers, strict=True)
    ]
