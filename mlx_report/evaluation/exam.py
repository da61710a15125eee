"""Held-out examples with their controls, as one model's tokenizer and settings give them."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from ..core.metrics import Goal
from ..core.sequences import by_kind
from ..data.answers import labels_among
from ..data.examples import Example
from ..data.leaks import RowHashes, hashes_of, leaked_among
from ..data.rows import Row, calls_of
from ..data.template import Template
from ..judge.verdict import Evaluation
from ..store.results import Answer, Basis, Controls, ExampleLoss, Losses, Question, Task, Usage
from ..trainers.mlx_lm.data import RowFormat, Source
from .controls import Prompting, after_other_prompts, partners
from .measure import Batching, Subject, losses_of, replies_of
from .method import Method
from .replies import Reply, reply_of
from .scorers import AUTOMATIC, Scorer
from .storable import storable
from .usage import usage_of

_SPARE_TOKENS = 32  # for a base that leads up to its answer


class Rivals(NamedTuple):
    """The base model's answers to one question: as it is, and after examples."""

    base: Answer
    prompted: Answer | None


class Baseline(NamedTuple):
    """All that is measured of a base model. In `losses`, it stands as the tuned one."""

    losses: Losses
    answers: list[Rivals | None]


@dataclass(frozen=True, kw_only=True)
class Exam:
    """The rows to score on, and how.

    Attributes:
        training: A sample of the training rows, for the examples and the choice of a scorer.
        trained: The hashes of all the rows that were trained on.
        left_out: How many of the source's rows were.
        rows: A checksum of all the source's rows.
    """

    source: Source
    examples: list[Example]
    template: Template
    batching: Batching
    method: Method
    training: list[Row]
    trained: list[RowHashes]
    left_out: int = 0
    rows: str | None = None

    @property
    def is_masked(self) -> bool:
        return any(each.masked for each in self.examples)

    @property
    def goal(self) -> Goal:
        return RowFormat(self.source.rows).goal

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(self.examples, self.template, self.source.answer_after)

    @functools.cached_property
    def _asked(self) -> list[Example]:
        """The rows that the controls are for."""
        return [each for each in self.examples if each.is_question and not each.leaked]

    @functools.cached_property
    def questions(self) -> list[Example]:
        """If there is a scorer: each turn of the assistant's that was not trained on."""
        if self.method.scorer is None or (self.goal, self.method.scorer) == ("pairs", AUTOMATIC):
            return []
        rows = self._asked or [each for each in self.examples if each.is_question]
        # The rows may share their first turns, or be one chat's turns themselves.
        known, earlier = {each.row.content_id() for each in rows}, []
        for each in rows:
            for row in each.row.up_to_each_answer()[:-1]:
                if row.content_id() not in known and (turn := each.asking(row, self.template)):
                    known.add(row.content_id())
                    earlier.append(turn)
        seen = leaked_among(hashes_of(each.row for each in earlier), self.trained)
        unseen = (turn for at, turn in enumerate(earlier) if at not in seen)
        return sorted([*rows, *unseen], key=lambda each: (each.id, each.line, len(each.row.turns)))

    @functools.cached_property
    def scorer(self) -> Scorer:
        if isinstance(named := self.method.scorer, Scorer):
            return named
        held_out, decode = [each.row for each in self.questions], self.template.tokenizer.decode
        turns = [turn for row in self.training for turn in row.up_to_each_answer()]
        return Scorer.ours(named or "", turns, held_out, decode)

    @functools.cached_property
    def max_tokens(self) -> int:
        longest = max((len(each.answer_tokens) for each in self.questions), default=0)
        fitted = min(longest + longest // 2 + _SPARE_TOKENS, self.batching.max_length)
        return self.method.max_tokens or fitted

    @functools.cached_property
    def _labels(self) -> list[str]:
        return labels_among(row.answer for row in self.training or [e.row for e in self._asked])

    @functools.cached_property
    def _prompting(self) -> Prompting | None:
        if not self._asked:
            return None
        wanted = self.method.shots, self.method.instruction
        prompting = Prompting(self.template, self._asked, self.training, self._labels, *wanted)
        return prompting if prompting.shots or self.method.instruction else None

    @functools.cached_property
    def prompted(self) -> list[Example]:
        prompting = self._prompting
        return _shortest_first([prompting.of(each) for each in self._asked] if prompting else [])

    @functools.cached_property
    def _swapped(self) -> list[Example]:
        is_needed = self.controls.has_other_prompts
        return _shortest_first(after_other_prompts(self._asked, self.template)) if is_needed else []

    @functools.cached_property
    def controls(self) -> Controls:
        left_out = {}
        if not self._asked:
            left_out = dict.fromkeys(("prompted", "blind"), "the rows have no prompts")
        elif self.goal != "pairs" and not partners(self._asked):
            left_out["blind"] = "all the rows have the same prompt"
        if self._asked and not self.prompted:
            left_out["prompted"] = self._why_not_prompted()
        shots = len(self._prompting.shots) if self._prompting else 0
        return Controls(
            shots, bool(self.method.instruction), bool(self._labels), left_out, self.goal
        )

    def _why_not_prompted(self) -> str:
        if self.method.shots == 0:
            return "--shots is 0"
        if not self.training:
            return "no training rows were found"
        return "no example fits the length limit; --instruction needs less room"

    def with_the_bases_controls(self, losses: list[ExampleLoss], base: Subject) -> Losses:
        """`losses` are the base's own."""
        return Losses(
            self.source.name,
            losses,
            is_plain_text=not any(each.is_question for each in self.examples),
            left_out=self.left_out,
            controls=self.controls,
            usage=self.usage,
            prompted=self._finite(base, self.prompted, "loss after examples"),
            base_blind=self.blind_losses(base),
        )

    def blind_losses(self, subject: Subject) -> list[ExampleLoss]:
        return self._finite(subject, self._swapped, "loss after other prompts")

    @functools.cached_property
    def _own_batching(self) -> Batching:
        return self.batching.with_rows_up_to(_most_tokens(self.examples))

    def batching_for(self, longer: list[Example]) -> Batching:
        return self._own_batching.for_longer_rows(_most_tokens(longer))

    def _finite(self, subject: Subject, examples: list[Example], job: str) -> list[ExampleLoss]:
        losses = losses_of(subject, examples, self.batching_for(examples), job)
        return [each for each in losses if math.isfinite(each.nll)]

    def replies(self, subject: Subject, job: str = "answers") -> list[Reply]:
        return self._replies(subject, self.questions, job)

    def _replies(self, subject: Subject, questions: list[Example], job: str) -> list[Reply]:
        options = self.method.template_options
        return replies_of(
            subject, questions, self.template, self.max_tokens, self._own_batching, options, job
        )

    def rivals(self, base: Subject, own: list[Reply]) -> list[Rivals | None]:
        """For each question. `own` are the base's replies with no examples."""
        prompting = self._prompting if self.prompted else None
        prompted = [prompting.of(each) if prompting else None for each in self.questions]
        replies = iter(self._replies(base, list(filter(None, prompted)), "answers after examples"))
        scored = self.scorer.scored
        return [
            Rivals(scored(reply, question), scored(next(replies), question) if has_room else None)
            for question, reply, has_room in zip(self.questions, own, prompted, strict=True)
        ]

    def task(
        self, replies: list[Reply], rivals: Sequence[Rivals | None], basis: Basis | None = None
    ) -> Task:
        """Raises UsageError if the user's scorer fails."""
        tuned = map(self.scorer.scored, replies, self.questions)
        blind, is_constant = self._blind_answers(replies)
        questions = [
            Question(
                each.id,
                each.line,
                each.prompt,
                each.expected,
                rival.base,
                own,
                each.leaked,
                rival.prompted,
                without,
            )
            for each, own, rival, without in zip(self.questions, tuned, rivals, blind, strict=True)
            if rival is not None
        ]
        how = self.scorer.name, self.scorer.version, self.max_tokens
        task = Task(
            self.source.name,
            self.source.unit,
            *how,
            questions,
            self.left_out,
            basis,
            self.controls,
            self.method.max_tokens is None,
            is_constant,
        )
        return storable(task)

    def _blind_answers(self, replies: list[Reply]) -> tuple[Sequence[Answer | None], bool]:
        """The model's replies to other questions or, where that scores more, the commonest answer.

        The second value says that it is the commonest for every kind of row.
        """
        others, found = partners(self.questions), list[Answer | None]([None] * len(replies))
        if "blind" in self.controls.left_out or not others:
            return found, False
        is_constant = True
        for group in by_kind([each.row.kind() for each in self.questions]):
            questions = [self.questions[at] for at in group]
            scores = self._scores([replies[others[at]] for at in group], questions)
            commonest = _commonest_reply(questions)
            constant = self._scores([commonest] * len(group), questions) if commonest else []
            if constant and sum(constant) >= sum(scores):
                scores = constant
            else:
                is_constant = False
            for at, score in zip(group, scores, strict=True):
                found[at] = Answer("", True, score)
        return found, is_constant

    def _scores(self, replies: list[Reply], questions: list[Example]) -> list[float]:
        return [each.score for each in map(self.scorer.scored, replies, questions)]

    def baseline(self, base: Subject) -> Baseline:
        losses = self.with_the_bases_controls(losses_of(base, self.examples, self.batching), base)
        return Baseline(losses, self.rivals(base, self.replies(base)) if self.questions else [])

    def put_to(
        self, subject: Subject, baseline: Baseline, basis: Basis, *, with_the_blind: bool = True
    ) -> Evaluation:
        """Spoiled weights are not asked. Raises UsageError if the user's scorer fails."""
        own = losses_of(subject, self.examples, self.batching)
        is_sound = all(math.isfinite(each.nll) for each in own)
        blind = self.blind_losses(subject) if is_sound and with_the_blind else []
        losses = structs.replace(
            baseline.losses, tuned=own, base=baseline.losses.tuned, blind=blind, basis=basis
        )
        if not (is_sound and self.questions and len(self.questions) == len(baseline.answers)):
            return Evaluation(None, storable(losses))
        return Evaluation(
            None, storable(losses), self.task(self.replies(subject), baseline.answers, basis)
        )


def _most_tokens(examples: list[Example]) -> int:
    return max((len(each.tokens) for each in examples), default=1)


def _shortest_first(examples: Sequence[Example | None]) -> list[Example]:
    return sorted(filter(None, examples), key=lambda each: len(each.whole))


def _commonest_reply(questions: list[Example]) -> Reply | None:
    """None if no two expect the same."""
    ((commonest, count),) = Counter(each.expected for each in questions).most_common(1)
    row = next(each.row for each in questions if each.expected == commonest)
    return reply_of(commonest, calls_of(row.turns[-1])) if count > 1 else None
