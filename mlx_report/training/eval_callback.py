"""Evaluate a model during training: its samples at each validation, and its baselines once.

Only rank 0 evaluates. Once training has begun, a failed evaluation warns and never stops it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from mlx_report.analysis.findings.memorization import fails_to_generalize
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.stored_results import combine_validations
from mlx_report.analysis.verdict import Evaluation
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.data.leaks import RowHashes, hash_source
from mlx_report.data.splits import read_split
from mlx_report.data.trained_rows import load_trained_rows
from mlx_report.evaluation.datasets import Selection, load_dataset
from mlx_report.evaluation.models import Model, TrainingModel
from mlx_report.evaluation.pipeline import (
    Predictions,
    measure_training_fit,
    predict,
    score,
    shuffled_losses,
)
from mlx_report.evaluation.scorers import AUTOMATIC
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.evaluation.vision import VisionModel
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.trainer_protocol import LanguageModel, PreparedTraining
from mlx_report.runs.events import NO_VERDICT, Note, PreflightNotes
from mlx_report.runs.results import (
    ExampleLoss,
    LastTrainingFit,
    Losses,
    encode_results,
    read_results,
)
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

# A run ends by generating at most this many tokens from each model. Longer answers than the second
# limit would take too many forward passes, and are left to `eval`.
_FINAL_TOKEN_BUDGET = 12_288
_MAX_FINAL_ANSWER_TOKENS = 256


class EvalCallback:
    """Runs the evaluation pipeline on the model in training, and stores the results in its run.

    Args:
        make_task: Called when the task is first needed, which is after any resume.
        restore_base: Returns a context that gives the base model. With it, the baselines are
            measured after training and do not delay the first step.
        initial_model: Replaces `model` before the first step, if its results are cached.
    """

    def __init__(
        self,
        make_task: Callable[[], Task],
        model: Model,
        run: LiveRun,
        restore_base: Callable[[], contextlib.AbstractContextManager[Model]] | None = None,
        initial_model: Model | None = None,
    ) -> None:
        self._restore_base = restore_base
        self._initial_model = initial_model or model
        self._make_task = make_task
        self._model = model
        self._run = run

    @functools.cached_property
    def task(self) -> Task:
        """The held-out samples, and how to score them."""
        return self._make_task()

    @functools.cached_property
    def _final_task(self) -> Task:
        """The verdict's task: with the user's scorer, or an automatic one within a token budget."""
        task = self.task
        if task.scoring.scorer or task.dataset.training_mode != "answers":
            return task
        scored = replace(task, scoring=replace(task.scoring, scorer=AUTOMATIC))
        if not scored.questions or scored.max_tokens > _MAX_FINAL_ANSWER_TOKENS:
            return task
        count = _FINAL_TOKEN_BUDGET // scored.max_tokens
        return replace(scored, scoring=replace(scored.scoring, max_questions=count))

    def evaluate(self, step: int, losses: list[ExampleLoss] | None = None) -> Evaluation:
        """Evaluate the current weights, and store the results under `step`.

        Args:
            losses: The samples' losses, if the trainer's validation has already computed them.

        Returns:
            The evaluation, which is empty if it failed or the weights have diverged.

        Raises:
            UsageError: The task cannot be scored at all, which shows before the first step.
        """
        task = self.task
        if task.scoring.scorer and not task.questions:
            name = task.dataset.source.name
            raise UsageError(f"--scorer needs prompts and answers, and {name} has none")
        if step == 0 and not self._defers_baselines:
            return self._evaluate_base(self._initial_model, losses)
        predictions = Predictions(losses=losses or [])
        with _warn_on_error("evaluate the held-out rows"):
            predictions = predict(task, self._model, losses=losses)
        return self._score_and_store(step, task, predictions)

    @property
    def _defers_baselines(self) -> bool:
        # With `--scorer`, each validation's answers are stored beside those of the baselines.
        return self._restore_base is not None and not self.task.scoring.scorer

    def _evaluate_base(self, base: Model, losses: list[ExampleLoss] | None) -> Evaluation:
        """Evaluate the base model with all its baselines or, if that fails, without them."""
        task = self._final_task
        predictions = None
        with _warn_on_error("measure the baselines"):
            predictions = predict(task, base, "few_shot", "shuffled", losses=losses)
        if predictions is None:
            task = self.task
            predictions = Predictions(losses=losses or [])
            with _warn_on_error("evaluate the held-out rows"):
                predictions = predict(task, base, losses=losses)
            predictions.has_few_shot_failed = True
        return self._score_and_store(0, task, predictions)

    def _score_and_store(self, step: int, task: Task, predictions: Predictions) -> Evaluation:
        """Score and store predictions. If the scorer fails, the losses are still stored."""
        if not predictions.losses or predictions.has_diverged:
            return Evaluation(step, None)
        base = self._read_base_evaluation() if step else None
        evaluation = None
        is_fatal = step == 0 and self.task.scoring.scorer
        with contextlib.nullcontext() if is_fatal else _warn_on_error("score the task"):
            evaluation = score(task, predictions, base)
        if evaluation is None:
            evaluation = score(task, replace(predictions, outputs=[]), base)
        assert evaluation.losses is not None
        self._store_results(step, structs.replace(evaluation.losses, task=evaluation.task))
        return evaluation

    def on_train_begin(self) -> None:
        """Evaluate the initial weights, unless `on_validation` is going to."""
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
            warn(f"cannot score the task ({error}); training continues")
            return {key: math.nan}
        if training_mode == "reward" or evaluation.losses is None:
            return {key: evaluation.measure(SCORE).mean}
        return compute_metric_means([VAL_PREFERRED, VAL_ANSWER_LOSS], evaluation.losses.tuned, key)

    def on_train_end(self, step: int) -> None:
        """Compute the results that the verdict lacks. The model must hold `step`'s weights."""
        if not step or self._run.info.rank != 0:
            return
        initial = self._read_results(0)
        if initial is None:
            return
        if self._read_results(step) is None:
            self.evaluate(step)
        # A run that was stored before baselines existed has no `controls`.
        if self._read_results(step) is None or initial.controls is None:
            return
        if self._restore_base is not None and self._defers_baselines:
            with _warn_on_error("measure the baselines"), self._restore_base() as base:
                self._evaluate_base(base, initial.tuned)
        if isinstance(self._model, TrainingModel):
            self._model.name = "fine-tuned"  # This shows its progress, now that training has none.
        with _warn_on_error("score the task"):
            self._score_final_answers(step)
        with _warn_on_error("measure the shuffled-prompt baseline"):
            self._measure_shuffled_prompts(step)
        with _warn_on_error("evaluate the training rows"):
            self._measure_training_fit(step)

    def measure_last_training_fit(self, step: int, best_step: int) -> None:
        """Count the training answers that the last weights reproduce, if the best learned little.

        The model must hold `step`'s weights. The count is stored with the results of `best_step`.
        """
        if self._run.info.rank != 0:
            return
        with _warn_on_error("evaluate the training rows"):
            initial = self._read_results(0)
            best = self._read_results(best_step)
            if initial is None or best is None or best.training_fit is None:
                return
            validation = combine_validations(self._run.history(), best_step, initial, best)
            if not fails_to_generalize(validation):
                return
            fit = measure_training_fit(self.task, self._model)
            if fit is not None:
                last = LastTrainingFit(step=step, fit=fit)
                self._store_results(best_step, structs.replace(best, last_training_fit=last))

    def _score_final_answers(self, step: int) -> None:
        """Generate and score answers, unless the validation did, or the base model has none."""
        losses = self._read_results(step)
        if losses and losses.task is None and self._read_base_evaluation().task is not None:
            predictions = predict(self._final_task, self._model, losses=losses.tuned)
            self._score_and_store(step, self._final_task, predictions)

    def _measure_shuffled_prompts(self, step: int) -> None:
        losses = self._read_results(step)
        if losses and not losses.blind and self.task.dataset.setup.needs_shuffled_prompts:
            shuffled = shuffled_losses(self.task, self._model)
            self._store_results(step, structs.replace(losses, blind=shuffled))

    def _measure_training_fit(self, step: int) -> None:
        losses = self._read_results(step)
        if losses and losses.task is not None and losses.training_fit is None:
            fit = measure_training_fit(self.task, self._model)
            self._store_results(step, structs.replace(losses, training_fit=fit))

    def _read_base_evaluation(self) -> Evaluation:
        """Read the base model's task scores from the run, without its losses.

        Those losses are stored at step 0 only, and are not repeated at later steps.
        """
        initial = self._read_results(0)
        dataset = self.task.dataset
        losses = Losses(dataset.source.name, [], left_out=dataset.left_out)
        return Evaluation(0, losses, initial.task if initial else None)

    def _read_results(self, step: int) -> Losses | None:
        return read_results(self._run.info.path, self._run.history().validations.get(step), Losses)

    def _store_results(self, step: int, losses: Losses) -> None:
        losses = structs.replace(losses, file=self._run.masker.mask_text(losses.file), base=[])
        self._run.journal.append(*encode_results(self._run.info.path, step, "validation", losses))


def create_eval_callback(
    training: PreparedTraining, config: TrainingConfig, run: LiveRun
) -> EvalCallback | None:
    """Create the callback for a trainer that runs its own validation, on rank 0 only.

    If the model cannot be evaluated, record why in the run and return None. The trainer's own
    validation loss then selects the best weights.
    """
    if training.model_to_evaluate is None or run.info.rank != 0:
        return None
    try:
        return _build_eval_callback(training, config, run)
    except Exception as error:  # The trainer's internals may have changed.
        reason = describe_failure(error)
    warn(f"this run will have no verdict: {reason}")
    message = escape_surrogates(run.masker.mask_text(reason))
    note = Note(kind=NO_VERDICT, message=message, advice="", alarm=False)
    run.journal.append(PreflightNotes([note]))
    if not config.monitor and config.training_mode != "reward":
        run.journal.amend_header(objective=VALIDATION_LOSS)
    return None


def _build_eval_callback(
    training: PreparedTraining, config: TrainingConfig, run: LiveRun
) -> EvalCallback:
    """Build a task with as many held-out rows as the trainer validates on, and wrap its model."""
    assert training.model_to_evaluate is not None
    trainer_model = training.model_to_evaluate()
    if not config.val_batches:
        raise UsageError("--val-batches is 0")
    sample_count = -1 if config.val_batches < 0 else config.val_batches * config.batch_size

    if not isinstance(trainer_model, LanguageModel):
        model = VisionModel(trainer_model.vlm)
        images = model.choose(config, trainer_model.valid, trainer_model.train, sample_count)
        return EvalCallback(lambda: Task(images), model, run)

    if config.training_mode is None:
        raise UsageError(f"the rows of --train-mode {config.train_mode} have no reference answers")
    compatibility.require(compatibility.INFERENCE)
    source = read_split(config, "train", trainer_model.tokenizer)
    hashes = [hash_source(source, with_earlier_turns=True)] if source else []
    trained_hashes, _ = record_trained_rows(run, hashes, config.resume_adapter_file)
    selection = Selection(split="valid", examples=sample_count)
    dataset = load_dataset(config, trainer_model.tokenizer, selection, trained_hashes)
    scorer = REWARD_SCORER if config.training_mode == "reward" else None
    task = Task(dataset, ScoringConfig.from_training_config(config, scorer))
    network = trainer_model.network

    @contextlib.contextmanager
    def restore_base() -> Iterator[Model]:
        with network.without_adapters():
            yield TrainingModel(network, "base")

    defers_baselines = (
        network.trains_only_adapters
        and not (trainer_model.alters_base or config.resume_adapter_file)
        and run.info.world_size == 1  # A distributed run has no final evaluation.
    )
    return EvalCallback(
        lambda: task, TrainingModel(network), run, restore_base if defers_baselines else None
    )


def record_trained_rows(
    run: LiveRun, hashes: list[RowHashes], initial_weights: str | None
) -> tuple[list[RowHashes], list[RowHashes]]:
    """Store the hashes of a new run's training rows, so that leaks can be detected later.

    Args:
        hashes: The hashes of this run's training rows.
        initial_weights: The `--resume-adapter-file`, whose training rows are stored too.

    Returns:
        The hashes of all rows that the weights were trained on, and those inherited from
        `initial_weights` alone. The second list is empty if the run already has a record.
    """
    recorded = read_trained_rows(run.info.path).tables
    if recorded or not hashes:
        return recorded, []
    inherited = TrainedRows([], is_on_record=not initial_weights)
    if initial_weights:
        with contextlib.suppress(UsageError):  # Their settings or their rows may be gone.
            inherited = load_trained_rows([identify_weights(Path(initial_weights))], None)
    all_hashes = hashes + inherited.tables
    if run.info.rank == 0:
        write_trained_rows(run.info.path, inherited._replace(tables=all_hashes))
    return all_hashes, inherited.tables


def compute_metric_means(
    metrics: Sequence[Metric], losses: list[ExampleLoss], monitored_key: str
) -> dict[str, float]:
    """Return each metric's mean over the samples that did not leak from the training set.

    A metric that cannot be measured is omitted, except for the monitored one, which selects the
    best weights. If all samples leaked, that one is measured on the leaked samples.
    """
    means = {}
    including_leaked = Losses("", [structs.replace(loss, leaked=False) for loss in losses])
    for metric in metrics:
        is_monitored = metric.key == monitored_key
        measurement = Measurement.from_results(metric, Losses("", losses))
        if is_monitored and not measurement:
            measurement = Measurement.from_results(metric, including_leaked)
            if not measurement and metric is VAL_ANSWER_LOSS:  # Every answer is truncated.
                measurement = Measurement.from_results(VAL_NLL, including_leaked)
        if measurement or is_monitored:
            means[metric.key] = measurement.mean
    return means


def describe_failure(error: Exception) -> str:
    """Return a UsageError's own message, or a one-line description of any other error."""
    return str(error) if isinstance(error, UsageError) else describe_error(error)


@contextlib.contextmanager
def _warn_on_error(action: str) -> Iterator[None]:
    """Turn any exception in the block into a warning that `action` failed."""
    try:
        yield
    except Exception as error:
        warn(f"cannot {action} ({describe_failure(error)}); the run continues without it")
