"""Everything that happens between two of mlx-lm's steps: reports, validation and the next batch.

The loop keeps mlx-lm's order of random draws and distributed collectives, so that the trained
weights are the same as plain mlx-lm's, bit for bit.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from mlx_report.callbacks.reporter import Reporter
from mlx_report.data.answer_separators import set_answer_separators
from mlx_report.data.leaks import RowHashes, find_leaked_indices, hash_source
from mlx_report.evaluation.models import TrainingModel, open_result_cache
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.trainer_protocol import PreparedTraining
from mlx_report.runs.events import Batch, PreflightNotes
from mlx_report.training.eval_callback import EvalCallback, record_trained_rows
from mlx_report.training.lora import reports
from mlx_report.training.lora.batches import BatchLoader
from mlx_report.training.lora.display import TrainingDisplay
from mlx_report.training.lora.grad_norm import GradientRecorder
from mlx_report.training.lora.memory_watch import MemoryForecaster
from mlx_report.training.lora.preflight import run_preflight
from mlx_report.training.lora.samples import SampleGenerator
from mlx_report.training.lora.validation import ValidationResult, Validator
from mlx_report.training.steps import ProtectedSteps
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import SCORE, VAL_SCORE
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import broadcast
from mlx_report.utils.training_callback import StopTraining

_PAUSE_VALIDATION_DIVISOR = 5


class FineTuneLoop(PreparedTraining):
    """Feeds mlx-lm's trainer one batch at a time, and validates and reports in its place.

    Attributes:
        step: The number of completed steps.
    """

    def __init__(
        self,
        *,
        call: TrainCall,
        config: LoraTrainingConfig,
        scoring: ScoringConfig,
        reporter: Reporter,
    ) -> None:
        super().__init__(
            model=call.model,
            optimizer=call.optimizer,
            adapter_config=call.adapter_config,
            total=call.args.iters,
            save_every=call.args.steps_per_save,
            steps_per_update=call.args.grad_accumulation_steps,
            base=call.base,
            validates_saved_weights=True,
        )
        self._call = call
        self._config = config
        self._scoring = scoring
        self._reporter = reporter
        set_answer_separators(call.sources.values(), config.answer_after, call.tokenizer)
        self._loader = BatchLoader(call)
        self._memory = MemoryForecaster(call, self._loader)
        self._validator = Validator(call, config)
        self._sample_generator = SampleGenerator(call, config)
        self._window = reports.ReportWindow()
        self.step = 0
        self._batch: Any = None
        self._step_start_time = 0.0
        self._epochs = 0.0
        self._trained_tokens = 0
        self._tokens_before_resume = 0
        self._best_value: float | None = None  # Of the monitored metric.
        self._last_validated_step = -1

    def train(self, steps: ProtectedSteps) -> None:
        """Run the preflight checks, and then train until `steps` ends."""
        self._steps = steps
        self._run = steps.protection.run
        self._clock = self._run.clock
        self.step = steps.done
        self._display = TrainingDisplay(self.total, self.step, self._clock.now)
        self._gradients = GradientRecorder(self._call)
        with self._display, self._gradients.recording():
            self._prepare()
            step_numbers = steps.iterate_with_hooks(self._before_step, self._on_train_end)
            with contextlib.closing(step_numbers):
                # Advancing `step_numbers` calls `_before_step`, which draws the batch.
                self._call.train_on_batches(map(self._begin_step, step_numbers), self._after_step)

    def use_best_weights(self) -> contextlib.AbstractContextManager[int | None]:
        """Return a context in which the model has its best weights. It gives their step, if any."""
        return self._steps.protection.use_best_weights()

    def _prepare(self) -> None:
        """Check the data and settings, set up evaluation, and print the training plan."""
        preflight = run_preflight(self._call, self._config, self.step)
        if self.step == 0:
            self._reporter.log(preflight.sizes, 0)

        train_split = preflight.train_split
        row_identities = train_split.identities() if train_split else None
        run_hashes = [train_split.training_hashes()] if train_split else []
        trained_hashes = self._record_trained_rows(run_hashes)
        self._validator.mark_leaked_rows(trained_hashes)

        def make_task() -> Task:
            dataset = self._validator.build_dataset(row_identities, trained_hashes)
            return Task(dataset, self._scoring)

        self._eval_callback = EvalCallback(
            make_task,
            TrainingModel(self._call, on_progress=self._steps.session.record_progress),
            self._run,
            restore_base=self._restore_base if self._can_restore_base() else None,
            initial_model=None if self._config.resume_adapter_file else self._make_base_model(None),
        )

        self._notes = [
            replace(note, message=self._sanitize(note.message)) for note in preflight.notes
        ]
        self._run.journal.append(PreflightNotes(self._notes))
        for line in preflight.lines:
            self._display.print(line)

        references = self._sample_generator.get_prompts_and_references()
        self._reporter.log(references, self.step)
        self._display.show_samples(references)
        wants_samples = self._config.sample_prompt or self._config.sample_rows
        if wants_samples and not preflight.sizes["val_examples"]:
            warn(
                "no samples will be generated: they are generated at validations, and there is no "
                "validation set"
            )

    def _can_restore_base(self) -> bool:
        return self._call.trains_only_adapters and not self._config.resume_adapter_file

    @contextlib.contextmanager
    def _restore_base(self) -> Iterator[TrainingModel]:
        with self._call.without_adapters():
            yield self._make_base_model("base")

    def _make_base_model(self, name: str | None) -> TrainingModel:
        """Wrap the model while it is the base. Other runs and `eval` share its cached results."""
        cache = open_result_cache(self.base) if self.base else None
        return TrainingModel(self._call, name, cache, self._steps.session.record_progress)

    def _record_trained_rows(self, run_hashes: list[RowHashes]) -> list[RowHashes]:
        """Store and return the hashes of all rows trained on, and warn if test rows leaked."""
        initial_weights = self._config.resume_adapter_file
        trained, inherited = record_trained_rows(self._run, run_hashes, initial_weights)
        if self._config.test and inherited:
            leaked = find_leaked_indices(hash_source(self._call.sources["test"]), inherited)
            if leaked:
                warn(f"--test includes {len(leaked):,} rows that {initial_weights} was trained on")
        return trained

    def _sanitize(self, text: str) -> str:
        """Mask secrets and escape invalid Unicode, so that the text can be stored."""
        return escape_surrogates(self._run.masker.mask_text(text))

    def state_dict(self) -> dict[str, Any]:
        """Return the loop's state for a checkpoint."""
        return {
            "batches": self._loader.state_dict(self.step),
            "window": dataclasses.asdict(self._window),
            "trained_tokens": self._trained_tokens,
            "lowest": self._best_value,
            "validated_step": self._last_validated_step,
            "validation": self._validator.settings,
        }

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Restore a `state_dict`, and revalidate the best weights if the validation has changed."""
        self._validator.resume(state["validation"])
        self._loader.load_state_dict(state["batches"])
        self._epochs = self._loader.epochs
        self._window = reports.ReportWindow(**state["window"])
        self._trained_tokens = state["trained_tokens"]
        self._tokens_before_resume = state["trained_tokens"]
        if not self._validator.uses_same_samples_as(state["validation"]):
            self._steps.protection.rescore_best_weights(self._validate)
            return
        self._best_value = state["lowest"]
        self._last_validated_step = state.get("validated_step", -1)
        if self._best_value is not None:
            self._display.update_from_report({"best_val_loss": self._best_value})

    def _before_step(self, step: int) -> bool:
        """Draw the batch for `step`, and then validate if that is due. Return whether it was."""
        # mlx-lm draws the batch before it validates, and both use NumPy's global generator.
        self._batch = self._loader.draw(self.step)
        interval = self._call.args.steps_per_eval
        is_validation_due = step in (1, self.total) or bool(interval and step % interval == 0)
        if is_validation_due:
            self._validate(self.step)
        elif self._is_shortly_before_pause():
            with preserve_random_state():
                self._validate(self.step)
        self._memory.before_step()
        self._step_start_time = self._clock.now()
        return is_validation_due

    def _is_shortly_before_pause(self) -> bool:
        """Return whether to add a validation, so that a sweep does not rely on one noisy value.

        There is none with `--early-stop`, whose patience it would use up.
        """
        stop_at = self._config.stop_at
        if stop_at is None or self._config.early_stop:
            return False
        return self.step == stop_at - stop_at // _PAUSE_VALIDATION_DIVISOR

    def _begin_step(self, step: int) -> Any:
        """Return the batch of a step that is about to be taken."""
        self._gradients.before_step()
        return self._batch

    def _after_step(self, train_info: dict[str, Any]) -> None:
        """Add mlx-lm's figures for one step to the window, and report them if that is due."""
        loss = train_info["train_loss"]
        is_finite = math.isfinite(loss)
        if not is_finite and self._window.steps:
            self._flush_window()  # A non-finite step gets a report of its own.
        self.step += 1
        self._epochs = self._loader.epochs

        # mlx-lm's count of tokens restarts from 0 after a resume.
        tokens = self._tokens_before_resume + train_info["trained_tokens"] - self._trained_tokens
        self._trained_tokens += tokens
        # Use mlx-lm's own timing, unless the process was suspended during the step.
        elapsed = self._clock.now() - self._step_start_time
        seconds = min(1 / train_info["iterations_per_second"], elapsed)
        steps_to_report = min(-self.step % self._call.args.steps_per_report, self.total - self.step)
        is_update = self.step % self.steps_per_update == 0
        is_last_update = steps_to_report < self.steps_per_update or not is_finite
        self._window.add_step(
            loss=loss,
            tokens=tokens,
            seconds=seconds,
            grad_norm=self._gradients.after_step(wants_norm=is_update and is_last_update),
            lines=self._loader.batch_lines,
        )

        if not steps_to_report or not is_finite:
            self._flush_window()
        self._display.advance(self.step)
        memory_warning = self._memory.after_step(self.step, width=self._batch[0].shape[1])
        if memory_warning:
            self._run.journal.append(PreflightNotes([*self._notes, memory_warning]))
            self._display.print(f"! {memory_warning.message} {memory_warning.advice}")

    def _flush_window(self) -> None:
        """Report the steps since the last report, and start a new window."""
        self._report_window()
        self._window = reports.ReportWindow()

    def _report_window(self) -> None:
        """Log and display the window's metrics, and record the rows of its worst batch."""
        report = {
            "iteration": self.step,
            **self._window.compute_metrics(),
            "learning_rate": self._call.optimizer.learning_rate.item(),
            "trained_tokens": self._trained_tokens,
            "epoch": self._epochs,
            **reports.build_memory_report(self._memory.peak),
        }
        if self._window.its_rows:
            source = self._loader.source
            worst_batch = Batch(
                step=self.step,
                file=self._sanitize(source.name),
                unit=source.unit,
                rows=list(self._window.its_rows),
            )
            self._run.journal.append(worst_batch)
        with self._defer_stop():
            self._reporter.on_train_loss_report(report)
        self._display.update_from_report(report)
        self._display.display(self.step)

    def _validate(self, step: int) -> None:
        """Validate the current weights, generate samples, and report both under `step`."""
        session = self._steps.session
        result = self._validator.measure(session.record_progress)
        if result is None:
            return
        if step == self._last_validated_step:
            return  # It was reported before a resume, and ran again only for its random draws.
        self._last_validated_step = step
        report = result.report | self._evaluate_task(step, result)
        with self._defer_stop():
            self._reporter.on_val_loss_report({"iteration": step, **report})
        is_best = self._update_best_value(report)
        samples = {}
        if math.isfinite(report["val_loss"]):
            with session.without_peer_timeout():
                samples = self._sample_generator.generate()
            self._reporter.log(samples, step)
        self._display.show_validation(step, report | samples, self._best_value, is_best=is_best)

    def _evaluate_task(self, step: int, result: ValidationResult) -> dict[str, float]:
        """Evaluate the samples on rank 0, and return the scorer's result, if any, on all ranks."""
        with self._steps.session.without_peer_timeout():
            score = math.nan
            if self._run.info.rank == 0 and result.sample_losses:
                evaluation = self._eval_callback.evaluate(step, result.sample_losses)
                score = evaluation.measure(SCORE).mean
            if self._scoring.scorer is None:
                return {}
            return {VAL_SCORE.key: float(broadcast(repr(score).encode()))}

    def _update_best_value(self, report: dict[str, Any]) -> bool:
        """Track the monitored metric's best value, and return whether this report improved it.

        The display needs this even if no best weights are kept.
        """
        monitored = self._run.objective
        if monitored is None:
            return False
        if not monitored.improves(report.get(monitored.key, math.nan), self._best_value):
            return False
        self._best_value = report[monitored.key]
        return True

    def _on_train_end(self) -> None:
        """Report the remaining steps, validate the last weights, and run the final evaluation."""
        if self._window.steps:
            self._report_window()  # The window stays open, so that a resume reports all of it.
        if self._last_validated_step != self.step:
            # mlx-lm has no such validation, and `--test` draws its batches next.
            with preserve_random_state():
                self._validate(self.step)
        self._display.close()  # The final evaluation has progress bars of its own.
        if not self._steps.is_paused:
            self._steps.run_final_evaluation(self._eval_callback)

    @contextlib.contextmanager
    def _defer_stop(self) -> Iterator[None]:
        """Delay a StopTraining from the user's callback until the weights can be saved."""
        try:
            yield
        except StopTraining as stop:
            if stop.status != "stopped":
                raise
            self._steps.stop(str(stop))
