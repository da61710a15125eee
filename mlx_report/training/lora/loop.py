"""All that happens between two of mlx-lm's steps: reports, validation and the next batch.

It keeps mlx-lm's timetable, so that the weights are the same bit for bit.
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
from mlx_report.evaluation.models import TrainingModel
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.trainer_protocol import PreparedTraining
from mlx_report.runs.events import Batch, PreflightNotes
from mlx_report.training.eval_callback import EvalCallback, remember_rows
from mlx_report.training.lora import reports
from mlx_report.training.lora.batches import Batches
from mlx_report.training.lora.display import Display
from mlx_report.training.lora.memory_watch import MemoryWatch
from mlx_report.training.lora.preflight import preflight
from mlx_report.training.lora.samples import Samples
from mlx_report.training.lora.validation import Validator
from mlx_report.training.steps import ProtectedSteps
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import SCORE, VAL_SCORE
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import broadcast
from mlx_report.utils.training_callback import StopTraining


class FineTuneLoop(PreparedTraining):
    """Feeds mlx-lm one batch at a time, and does its validating and reporting for it."""

    def __init__(
        self,
        call: TrainCall,
        settings: LoraTrainingConfig,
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
            scores_its_checkpoints=True,
        )
        self._call, self._settings, self._reporter = call, settings, reporter
        self._scoring = scoring
        set_answer_separators(call.sources.values(), settings.answer_after, call.tokenizer)
        self._batches = Batches(call)
        self._memory = MemoryWatch(call, self._batches)
        self._validation = Validator(call, settings)
        self._samples = Samples(call, settings)
        self._window = reports.Window()
        self._batch: Any = None
        self._step_began = self._epochs = 0.0
        self.step = 0
        self._trained_tokens = self._tokens_before_resume = 0
        self._best: float | None = None
        self._validated_step = -1

    def train(self, steps: ProtectedSteps) -> None:
        self._steps, self._run, self.step = steps, steps.protection.run, steps.done
        self._clock = self._run.clock
        with (
            Display(self.total, self.step, self._clock.now) as self._display,
            reports.measuring_grad_norm(self._call),
        ):
            self._preflight()
            with contextlib.closing(steps.around(self._before_step, self._report_the_end)) as each:
                self._call.train_on_batches((self._batch for _ in each), self._after_step)

    def best_in_place(self) -> contextlib.AbstractContextManager[int | None]:
        return self._steps.protection.use_best_weights()

    def _preflight(self) -> None:
        found = preflight(self._call, self._settings, self.step)
        if self.step == 0:
            self._reporter.log(found.sizes, 0)
        own = found.training.identities() if found.training else None
        trained = self._remember_rows([found.training.training_hashes()] if found.training else [])
        self._validation.note_trained_rows(trained)
        self._evaluator = EvalCallback(
            lambda: Task(self._validation.dataset(own, trained), self._scoring),
            TrainingModel(
                self._call, self._validation.batch_size, self._steps.session.record_progress
            ),
            self._run,
        )
        self._notes = [replace(note, message=self._storable(note.message)) for note in found.notes]
        self._run.journal.append(PreflightNotes(self._notes))
        for line in found.lines:
            self._display.print(line)
        self._reporter.log(asked := self._samples.of_the_rows(), self.step)
        self._display.show_samples(asked)
        if not found.sizes["val_examples"] and (
            self._settings.sample_prompt or self._settings.sample_rows
        ):
            warn("samples are made at validations, and there is no validation set")

    def _remember_rows(self, own: list[RowHashes]) -> list[RowHashes]:
        file, test = self._settings.resume_adapter_file, self._call.sources["test"]
        trained, earlier = remember_rows(self._run, own, file)
        if (
            self._settings.test
            and earlier
            and (leaked := find_leaked_indices(hash_source(test), earlier))
        ):
            warn(f"--test counts {len(leaked):,} rows that {file} was trained on")
        return trained

    def _storable(self, text: str) -> str:
        return escape_surrogates(self._run.masker.mask_text(text))

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": self._batches.place(self.step),
            "window": dataclasses.asdict(self._window),
            "trained_tokens": self._trained_tokens,
            "lowest": self._best,
            "validated_step": self._validated_step,
            "validation": self._validation.settings,
        }

    def resume(self, step: int, state: dict[str, Any]) -> None:
        self._validation.resume(state["validation"])
        self._batches.seek(state["batches"])
        self._epochs = self._batches.epochs
        self._window = reports.Window(**state["window"])
        self._trained_tokens = self._tokens_before_resume = state["trained_tokens"]
        if not self._validation.measures_the_same_as(state["validation"]):
            self._steps.protection.rescore_best_weights(self._validate)
            return
        self._best, self._validated_step = state["lowest"], state.get("validated_step", -1)
        if self._best is not None:
            self._display.take({"best_val_loss": self._best})

    def _before_step(self, step: int) -> bool:
        self._batch = self._batches.draw(self.step)
        every = self._call.args.steps_per_eval
        if is_due := step in (1, self.total) or bool(every and step % every == 0):
            self._validate(self.step)
        self._memory.before_step()
        self._step_began = self._clock.now()
        return is_due

    def _after_step(self, train_info: dict[str, Any]) -> None:
        if not math.isfinite(loss := train_info["train_loss"]) and self._window.steps:
            self._close_window()  # The bad step gets a report to itself.
        self.step, self._epochs = self.step + 1, self._batches.epochs
        tokens = self._tokens_before_resume + train_info["trained_tokens"] - self._trained_tokens
        self._trained_tokens += tokens
        norm = self._call.optimizer.state.get(reports.GRAD_NORM)
        updated = norm is not None and self.step % self.steps_per_update == 0
        # mlx-lm's own figure, unless the process was suspended during the step.
        seconds = min(1 / train_info["iterations_per_second"], self._clock.now() - self._step_began)
        self._window.add(
            loss, tokens, seconds, norm.item() if updated else None, self._batches.rows
        )
        on_time = self.step % self._call.args.steps_per_report == 0 or self.step == self.total
        if on_time or not math.isfinite(loss):
            self._close_window()
        self._display.advance(self.step)
        if note := self._memory.after_step(self.step, self._batch[0].shape[1]):
            self._run.journal.append(PreflightNotes([*self._notes, note]))
            self._display.print(f"! {note.message} {note.advice}")

    def _close_window(self) -> None:
        self._report()
        self._window = reports.Window()

    def _report(self) -> None:
        report = {
            "iteration": self.step,
            **self._window.report(),
            "learning_rate": self._call.optimizer.learning_rate.item(),
            "trained_tokens": self._trained_tokens,
            "epoch": self._epochs,
            **reports.memory(self._memory.peak),
        }
        if rows := list(self._window.its_rows):
            source = self._batches.source
            self._run.journal.append(
                Batch(self.step, self._storable(source.name), source.unit, rows)
            )
        with self._stopping_cleanly():
            self._reporter.on_train_loss_report(report)
        self._display.take(report)
        self._display.display(self.step)

    def _validate(self, step: int) -> None:
        session = self._steps.session
        if (measured := self._validation.measure(session.record_progress)) is None:
            return
        if step == self._validated_step:  # It was reported before a resume, and only had to draw.
            return
        report, samples = measured.report, {}
        self._validated_step, loss = step, report["val_loss"]
        with session.without_peer_timeout():
            score = math.nan
            if self._run.info.rank == 0 and measured.examples:
                score = self._evaluator.evaluate(step, measured.examples).measure(SCORE).mean
            if self._scoring.scorer is not None:
                report[VAL_SCORE.key] = float(broadcast(repr(score).encode()))
        with self._stopping_cleanly():
            self._reporter.on_val_loss_report({"iteration": step, **report})
        is_best = self._note_if_best(report)
        if math.isfinite(loss):
            with session.without_peer_timeout():
                samples = self._samples.generate()
            self._reporter.log(samples, step)
        self._display.show_validation(step, report | samples, self._best, is_best=is_best)

    def _note_if_best(self, report: dict[str, Any]) -> bool:
        """For the display, which has a best even where no weights are kept."""
        objective = self._run.objective
        if objective is None or not objective.improves(
            report.get(objective.key, math.nan), self._best
        ):
            return False
        self._best = report[objective.key]
        return True

    def _report_the_end(self) -> None:
        if self._window.steps:
            self._report()  # The window stays open, so that a resume reports all of it.
        if self._validated_step != self.step:
            with preserve_random_state():  # mlx-lm has no such validation, and a test draws next.
                self._validate(self.step)
        self._steps.finish_evaluating(self._evaluator)

    @contextlib.contextmanager
    def _stopping_cleanly(self) -> Iterator[None]:
        """A stop that the user's callback raises waits until the weights can be saved."""
        try:
            yield
        except StopTraining as stop:
            if stop.status != "stopped":
                raise
            self._steps.stop(str(stop))
