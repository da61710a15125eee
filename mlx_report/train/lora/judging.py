"""What a fine-tune's verdict needs beside its validations: the controls, and a task's scores.

Rank 0 measures them. Nothing that goes wrong here ends a training that has begun.
"""

import contextlib
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ...core.messages import UsageError, describe, tell
from ...core.metrics import VAL_SCORE
from ...core.ranks import broadcast, get_world_size
from ...data.leaks import RowHashes
from ...data.splits import sample_of
from ...data.template import Template
from ...evaluate.exam import Exam, Rivals
from ...evaluate.method import Method
from ...store.results import Controls, Losses, Task, read_results, to_store
from ...trainers.mlx_lm.training import TrainCall
from ...writing.live_run import LiveRun
from .subject import ModelInTraining
from .validation import Validation


class Judging:
    """Stores each validation's examples, with what is measured beside them.

    Args:
        own: The hashes of the training file's rows, if they could be looked at.
        trained: Those of all the rows that the weights were trained on.
    """

    def __init__(
        self,
        call: TrainCall,
        method: Method,
        validation: Validation,
        run: LiveRun,
        own: RowHashes | None,
        trained: list[RowHashes],
        after_batch: Callable[[], None],
    ) -> None:
        self._call, self._method, self._validation, self._run = call, method, validation, run
        self._trained, self._model = trained, ModelInTraining(call, after_batch)
        self._own = own
        self._rivals: list[Rivals | None] | None = None

    @functools.cached_property
    def _exam(self) -> Exam:
        return Exam(
            source=self._call.sources["valid"],
            examples=self._validation.chosen,
            template=Template(self._call.tokenizer),
            batching=self._validation.batching,
            method=self._method,
            training=sample_of(self._call.sources["train"], self._own),
            trained=self._trained,
        )

    def keep(self, step: int, losses: Losses) -> dict[str, float]:
        """Returns the task's score, if there is a scorer. Every rank has to call it.

        Raises:
            UsageError: The scorer fails before the first step.
        """
        score = math.nan
        if self._run.info.rank == 0 and losses.tuned:
            if step == 0:
                losses = self._with_controls(losses)
            if self._method.scorer is not None:
                with _telling("score the task", unless=UsageError if step == 0 else ()):
                    task, score = self._task(step)
                    losses = replace(losses, task=task)
            self._store(step, losses)
        if self._method.scorer is None:
            return {}
        if get_world_size() > 1:
            score = float(broadcast(repr(score).encode()))
        return {VAL_SCORE.key: score}

    def _with_controls(self, losses: Losses) -> Losses:
        with _telling("measure the controls"):
            found = self._exam.with_the_bases_controls(losses.tuned, self._model)
            return replace(found, file=losses.file)
        return replace(losses, controls=Controls(left_out={"prompted": "it could not be measured"}))

    def _task(self, step: int) -> tuple[Task, float]:
        exam = self._exam
        if not exam.questions:
            raise UsageError(f"--scorer needs prompts and answers, and {exam.source.name} has none")
        replies = exam.replies(self._model)
        if step == 0:
            self._rivals = exam.rivals(self._model, replies)
        self._rivals = self._rivals or self._rivals_before_the_resume()
        task = exam.task(replies, self._rivals)
        return task, statistics.fmean(each.tuned.score for each in task.questions)

    def _rivals_before_the_resume(self) -> list[Rivals | None]:
        start = self._stored(0)
        questions = start.task.questions if start and start.task else []
        keys = _numbered([each.id for each in questions])
        known = {key: Rivals(q.base, q.prompted) for key, q in zip(keys, questions, strict=True)}
        return list(map(known.get, _numbered([each.id for each in self._exam.questions])))

    def wants_the_blind(self) -> bool:
        """Only rank 0 knows. A run from before there were controls goes without."""
        start = self._stored(0) if self._run.info.rank == 0 else None
        return bool(start and start.controls and not start.controls.has_labels)

    def add_the_blind(self, step: int) -> None:
        """The model has the weights of that step."""
        losses = self._stored(step) if step and self.wants_the_blind() else None
        if losses is not None and not losses.blind:
            with _telling("measure the blind control"):
                if blind := self._exam.blind_losses(self._model):
                    self._store(step, replace(losses, blind=blind))

    def _stored(self, step: int) -> Losses | None:
        return read_results(self._run.info.path, self._run.history().validations.get(step), Losses)

    def _store(self, step: int, losses: Losses) -> None:
        self._run.journal.append(*to_store(self._run.info.path, step, "validation", losses))


def _numbered(ids: list[str]) -> Iterator[tuple[str, int]]:
    """The turns of one row have its id."""
    seen = Counter[str]()
    for each in ids:
        seen[each] += 1
        yield each, seen[each]


@contextlib.contextmanager
def _telling(job: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, unless):
            raise
        cause = error if isinstance(error, UsageError) else describe(error)
        tell(f"cannot {job} ({cause}); training goes on")
