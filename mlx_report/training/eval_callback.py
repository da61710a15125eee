"""Evaluation during any training: the baselines at the start, and each validation's samples.

Only rank 0 evaluates. Nothing that goes wrong here ends a training that has begun.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import structs

from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.verdict import Evaluation
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.data.leaks import RowHashes, hash_source
from mlx_report.data.splits import read_split
from mlx_report.data.trained_rows import load_trained_rows
from mlx_report.evaluation.datasets import Selection, load_dataset
from mlx_report.evaluation.models import Model, TrainingModel
from mlx_report.evaluation.pipeline import Predictions, predict, score, shuffled_losses
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.evaluation.vision import VisionModel
from mlx_report.integrations.trainer_protocol import LanguageModel, PreparedTraining
from mlx_report.runs.events import NO_VERDICT, Note, PreflightNotes
from mlx_report.runs.results import ExampleLoss, Losses, encode_results, read_results
from mlx_report.runs.trained_rows import TrainedRows, read_trained_rows, write_trained_rows
from mlx_report.runs.weights import identify_weights
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.metrics import (
    DEFAULT_MONITORS,
    SCORE,
    VAL_ANSWER_LOSS,
    VAL_NLL,
    VAL_PREFERRED,
    VALIDATION_LOSS,
    Metric,
)
from mlx_report.utils.training_config import REWARD_SCORER, TrainingConfig


class EvalCallback:
    """Runs the evaluation pipeline on the model in training, and stores the results in its run.

    Args:
        make_task: Called when the task is first needed, which is after any resume.
    """

    def __init__(self, make_task: Callable[[], Task], model: Model, run: LiveRun) -> None:
        self._make_task = make_task
        self._model = model
        self._run = run

    @functools.cached_property
    def task(self) -> Task:
        return self._make_task()

    def evaluate(self, step: int, losses: list[ExampleLoss] | None = None) -> Evaluation:
        """Evaluate the present weights. The result is empty if that fails, or they have diverged.

        Args:
            losses: The samples' losses, if the trainer's validation has already computed them.

        Raises:
            UsageError: Before the first step, the task cannot be scored at all.
        """
        predictions = self._predict(step, losses)
        if predictions is None or not predictions.losses or predictions.has_diverged:
            return Evaluation(step, None)
        task = self.task
        if task.scoring.scorer and not task.questions:
            name = task.dataset.source.name
            raise UsageError(f"--scorer needs prompts and answers, and {name} has none")
        base = self._base() if step else None
        evaluation = None
        with _warn_on_error("score the task") if step else contextlib.nullcontext():
            evaluation = score(task, predictions, base)
        evaluation = evaluation or score(task, Predictions(losses=predictions.losses), base)
        assert evaluation.losses is not None
        self._store(step, structs.replace(evaluation.losses, task=evaluation.task))
        return evaluation

    def _predict(self, step: int, losses: list[ExampleLoss] | None) -> Predictions | None:
        """Predict as much as can be: with the baselines at step 0, without, or only the losses."""
        if step == 0:
            with _warn_on_error("measure the baselines"):
                return predict(self.task, self._model, "few_shot", "shuffled", losses=losses)
        with _warn_on_error("measure the held-out rows"):
            return predict(self.task, self._model, losses=losses)
        return Predictions(losses=losses) if losses else None

    def on_train_begin(self) -> None:
        """Evaluate the starting weights, if no validation of ours is going to."""
        if self.task.dataset.training_mode not in DEFAULT_MONITORS:
            self.evaluate(0)

    def on_validation(self, step: int) -> dict[str, float]:
        """Return the metrics to add to a validation that the trainer has done."""
        training_mode = self.task.dataset.training_mode
        if training_mode not in DEFAULT_MONITORS:
            return {}
        key = DEFAULT_MONITORS[training_mode].key
        try:
            evaluation = self.evaluate(step)
        except UsageError as error:
            warn(f"cannot score the task ({error}); training goes on")
            return {key: math.nan}
        if training_mode == "reward" or evaluation.losses is None:
            return {key: evaluation.measure(SCORE).mean}
        return means_of([VAL_PREFERRED, VAL_ANSWER_LOSS], evaluation.losses.tuned, key)

    def needs_shuffled_losses(self) -> bool:
        """Only rank 0 knows this. A run from before there were baselines goes without."""
        start = self._stored(0) if self._run.info.rank == 0 else None
        return bool(start and start.controls and start.controls.needs_shuffled_prompts)

    def on_train_end(self, step: int) -> None:
        """Complete the results of the weights that the verdict is of. The model has them now."""
        if not step or self._run.info.rank != 0 or self._stored(0) is None:
            return
        if self._stored(step) is None:
            self.evaluate(step)
        losses = self._stored(step)
        if losses is not None and not losses.blind and self.needs_shuffled_losses():
            with _warn_on_error("measure the shuffled-prompt baseline"):
                blind = shuffled_losses(self.task, self._model)
                self._store(step, structs.replace(losses, blind=blind))

    def _base(self) -> Evaluation:
        """Read the base's answers from the run. Its losses are stored at step 0 alone."""
        start = self._stored(0)
        losses = Losses(self.task.dataset.source.name, [], left_out=self.task.dataset.left_out)
        return Evaluation(0, losses, start.task if start else None)

    def _stored(self, step: int) -> Losses | None:
        return read_results(self._run.info.path, self._run.history().validations.get(step), Losses)

    def _store(self, step: int, losses: Losses) -> None:
        losses = structs.replace(losses, file=self._run.masker.mask_text(losses.file), base=[])
        self._run.journal.append(*encode_results(self._run.info.path, step, "validation", losses))


def eval_callback_for(
    training: PreparedTraining, training_config: TrainingConfig, run: LiveRun
) -> EvalCallback | None:
    """Make the callback for a trainer that validates by itself.

    If there can be no verdict, the run says why, and goes by the trainer's own loss.
    """
    if training.model_to_evaluate is None or run.info.rank != 0:
        return None
    try:
        task, model = _task_and_model(training, training_config, run)
        return EvalCallback(lambda: task, model, run)
    except Exception as error:  # The trainer's own insides may have changed.
        why = str(error) if isinstance(error, UsageError) else describe_error(error)
    warn(f"this run will have no verdict: {why}")
    run.journal.append(
        PreflightNotes([Note(NO_VERDICT, escape_surrogates(run.masker.mask_text(why)), "", False)])
    )
    if not training_config.monitor and training_config.training_mode != "reward":
        run.journal.amend_header(objective=VALIDATION_LOSS)
    return None


def _task_and_model(
    training: PreparedTraining, training_config: TrainingConfig, run: LiveRun
) -> tuple[Task, Model]:
    """Take as many held-out rows as the trainer validates on."""
    assert training.model_to_evaluate is not None
    trained_model = training.model_to_evaluate()
    if not training_config.val_batches:
        raise UsageError("--val-batches is 0")
    count = (
        -1
        if training_config.val_batches < 0
        else training_config.val_batches * training_config.batch_size
    )
    if not isinstance(trained_model, LanguageModel):
        model = VisionModel(trained_model.vlm)
        return Task(
            model.choose(training_config, trained_model.valid, trained_model.train, count)
        ), model
    if training_config.training_mode is None:
        raise UsageError(f"the rows of {training_config.train_mode} have no answer to go by")
    source = read_split(training_config, "train", trained_model.tokenizer)
    tables = [hash_source(source, with_earlier_turns=True)] if source else []
    trained, _ = remember_rows(run, tables, training_config.resume_adapter_file)
    selection = Selection(split="valid", examples=count)
    dataset = load_dataset(training_config, trained_model.tokenizer, selection, trained)
    scoring = ScoringConfig.of(
        training_config, REWARD_SCORER if training_config.training_mode == "reward" else None
    )
    return Task(dataset, scoring), TrainingModel(trained_model.network, dataset.batch_size)


def remember_rows(
    run: LiveRun, tables: list[RowHashes], starts_from: str | None
) -> tuple[list[RowHashes], list[RowHashes]]:
    """Record the hashes of the training rows in a new run.

    Returns:
        All that the weights were trained on and, in a new run, those of `starts_from` alone.
    """
    recorded = read_trained_rows(run.info.path).tables
    if recorded or not tables:
        return recorded, []
    earlier = TrainedRows([], is_on_record=not starts_from)
    with contextlib.suppress(UsageError):  # Their settings or their rows may be gone.
        earlier = (
            load_trained_rows([identify_weights(Path(starts_from))], None)
            if starts_from
            else earlier
        )
    if run.info.rank == 0:
        write_trained_rows(run.info.path, earlier._replace(tables=tables + earlier.tables))
    return tables + earlier.tables, earlier.tables


def means_of(
    metrics: Sequence[Metric], losses: list[ExampleLoss], monitored: str
) -> dict[str, float]:
    """Average without the leaked rows. If there are no others, those still choose the best."""
    means = {}
    include_leaked = Losses("", [structs.replace(loss, leaked=False) for loss in losses])
    for metric in metrics:
        measured = Measurement.from_results(metric, Losses("", losses))
        if metric.key == monitored:
            measured = measured or Measurement.from_results(metric, include_leaked)
            if not measured and metric is VAL_ANSWER_LOSS:  # All the answers are cut off.
                measured = Measurement.from_results(VAL_NLL, include_leaked)
        if measured or metric.key == monitored:
            means[metric.key] = measured.mean
    return means


@contextlib.contextmanager
def _warn_on_error(job: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, UsageError) else describe_error(error)
        warn(f"cannot {job} ({cause}); training goes on")
