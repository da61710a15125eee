"""What a fine-tune's verdict needs beside its validations: the controls, and a task's scores.

Rank 0 measures them. Nothing that goes wrong here ends a training that has begun.
"""

import contextlib
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..core.messages import UsageError, describe, tell
from ..core.metrics import VAL_ANSWER_LOSS, VAL_NLL, Metric
from ..data.leaks import RowHashes
from ..data.trained import trained_rows
from ..evaluation.exam import Exam, Rivals
from ..evaluation.measure import Subject
from ..judge.measurement import Measurement
from ..store.results import Controls, ExampleLoss, Losses, Task, read_results, to_store
from ..store.trained_rows import Trained, read_trained_rows, write_trained_rows
from ..store.weights import identify
from ..writing.live_run import LiveRun


class Judging:
    """Stores each validation's examples, with what is measured beside them.

    Args:
        exam: Makes the held-out examples, when they are first needed.
    """

    def __init__(self, exam: Callable[[], Exam], model: Subject, run: LiveRun) -> None:
        self._make_exam, self._model, self._run = exam, model, run
        self._rivals: list[Rivals | None] | None = None

    @functools.cached_property
    def exam(self) -> Exam:
        return self._make_exam()

    def keep(self, step: int, losses: Losses, *, scores: bool) -> float:
        """Returns the task's score, or NaN.

        Raises:
            UsageError: The scorer fails before the first step.
        """
        score = math.nan
        if self._run.info.rank == 0 and losses.tuned:
            if step == 0:
                losses = self._with_controls(losses)
            if scores:
                with telling("score the task", unless=UsageError if step == 0 else ()):
                    task, score = self._task(step)
                    losses = replace(losses, task=task)
            self._store(step, losses)
        return score

    def _with_controls(self, losses: Losses) -> Losses:
        with telling("measure the controls"):
            found = self.exam.with_the_bases_controls(losses.tuned, self._model)
            return replace(found, file=losses.file)
        return replace(losses, controls=Controls(left_out={"prompted": "it could not be measured"}))

    def _task(self, step: int) -> tuple[Task, float]:
        exam = self.exam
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
        return list(map(known.get, _numbered([each.id for each in self.exam.questions])))

    def wants_the_blind(self) -> bool:
        """Only rank 0 knows. A run from before there were controls goes without."""
        start = self._stored(0) if self._run.info.rank == 0 else None
        return bool(start and start.controls and start.controls.has_other_prompts)

    def add_the_blind(self, step: int) -> None:
        """The model has the weights of that step."""
        losses = self._stored(step) if step and self.wants_the_blind() else None
        if losses is not None and not losses.blind:
            with telling("measure the blind control"):
                if blind := self.exam.blind_losses(self._model):
                    self._store(step, replace(losses, blind=blind))

    def _stored(self, step: int) -> Losses | None:
        return read_results(self._run.info.path, self._run.history().validations.get(step), Losses)

    def _store(self, step: int, losses: Losses) -> None:
        self._run.journal.append(*to_store(self._run.info.path, step, "validation", losses))


def remember_rows(
    run: LiveRun, own: list[RowHashes], starts_from: str | None
) -> tuple[list[RowHashes], list[RowHashes]]:
    """All that its weights were trained on and, in a new run, those of `starts_from` alone."""
    tables = read_trained_rows(run.info.path).tables
    if tables or not own:
        return tables, []
    earlier = Trained([], is_on_record=not starts_from)
    with contextlib.suppress(UsageError):  # Their settings or their rows may be gone.
        earlier = trained_rows([identify(Path(starts_from))], None) if starts_from else earlier
    if run.info.rank == 0:
        write_trained_rows(run.info.path, earlier._replace(tables=own + earlier.tables))
    return own + earlier.tables, earlier.tables


def means_of(
    metrics: Sequence[Metric], examples: list[ExampleLoss], deciding: str
) -> dict[str, float]:
    """Without the rows that were trained on. With no others, those still choose the best."""
    means, with_leaked = {}, [replace(each, leaked=False) for each in examples]
    for metric in metrics:
        measured = Measurement.of(metric, Losses("", examples))
        if not measured and metric.key == deciding:
            measured = Measurement.of(metric, Losses("", with_leaked))
        if not measured and metric is VAL_ANSWER_LOSS and metric.key == deciding:
            measured = Measurement.of(VAL_NLL, Losses("", with_leaked))  # All are cut off.
        if measured or metric.key == deciding:
            means[metric.key] = measured.mean
    return means


def _numbered(ids: list[str]) -> Iterator[tuple[str, int]]:
    """The turns of one row have its id."""
    seen = Counter[str]()
    for each in ids:
        seen[each] += 1
        yield each, seen[each]


@contextlib.contextmanager
def telling(job: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, unless):
            raise
        cause = error if isinstance(error, UsageError) else describe(error)
        tell(f"cannot {job} ({cause}); training goes on")
