"""The step loop that every launcher shares, with saves, checkpoints and stops between steps."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

from mlx_report.analysis.trials import PAUSE_REASON
from mlx_report.callbacks.protection.protection import Protection
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.integrations.trainer_protocol import PreparedTraining
from mlx_report.runs.events import Saved
from mlx_report.training.adapter_folder import AdapterFolder
from mlx_report.training.eval_callback import EvalCallback
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import find_loss_key, infer_split
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.training_config import TrainingConfig
from mlx_report.utils.weights import SAVE_ERRORS, describe_save_error, get_trainable_weights


def check_monitor(config: TrainingConfig, reported_keys: Sequence[str]) -> None:
    """Raise UsageError if `--monitor` names a metric that the training does not report.

    Otherwise a long run could finish without having kept any best weights.
    """
    if not config.monitor or config.monitor in reported_keys:
        return
    has_validation = any(infer_split(key) == "validation" for key in reported_keys)
    detail = "" if has_validation else ", which has no validation"
    raise UsageError(
        f"--monitor {config.monitor} is not logged by this run{detail}. Choose from "
        f"{', '.join(reported_keys)}"
    )


class ProtectedSteps:
    """Yields a trainer's step numbers, and saves, checkpoints or stops between them.

    It is a `StepIterator`. A trainer that runs its own validation iterates over it. Our own
    loop, which validates between the steps, calls `iterate_with_hooks`.

    Attributes:
        folder: Writes saves to the adapter folder. It is None on every rank but 0.
        is_resumable: Whether training ended before its last step, and a resume would continue it.
    """

    def __init__(
        self,
        *,
        training: PreparedTraining,
        config: TrainingConfig,
        protection: Protection,
        session: RunSession,
        folder: AdapterFolder | None,
        eval_callback: EvalCallback | None,
    ) -> None:
        self.protection = protection
        self.session = session
        self.folder = folder
        self.is_resumable = False
        self._training = training
        self._config = config
        self._eval_callback = eval_callback
        self._synced_best = protection.monitor.best_score
        self._has_checked_monitor = False
        if folder is not None:
            folder.sync_best()
            protection.run.observers.append(self._sync_best_if_changed)

    @property
    def done(self) -> int:
        """The number of completed steps."""
        return self.protection.step

    @property
    def is_paused(self) -> bool:
        """Whether training has reached the step of `--stop-at`, and that is not its last."""
        return (self._config.stop_at or math.inf) <= self.done < self._training.total

    def stop(self, reason: str) -> None:
        """Request a clean stop after the current step."""
        self.protection.stop_conditions.request(StopTraining(reason))

    def measure(self, step: int) -> dict[str, float]:
        """Evaluate the current weights, and return metrics to add to the trainer's validation."""
        with self.session.without_peer_timeout(), preserve_random_state():
            return self._eval_callback.on_validation(step) if self._eval_callback else {}

    def __iter__(self) -> Iterator[int]:
        return self.iterate_with_hooks(self._before_trainer_step, self._after_trainer_ends)

    def _before_trainer_step(self, step: int) -> bool:
        """Evaluate the initial weights and check `--monitor`. Return False: it never validates."""
        if step == 1 and self._eval_callback:
            with self.session.without_peer_timeout(), preserve_random_state():
                self._eval_callback.on_train_begin()
        self._check_monitor_once()
        return False

    def _after_trainer_ends(self) -> None:
        """Run the final evaluation, unless the training is distributed."""
        if not self.session.group and self._eval_callback:
            with preserve_random_state():
                self.run_final_evaluation(self._eval_callback)

    def run_final_evaluation(self, eval_callback: EvalCallback) -> None:
        """Evaluate the weights that get the verdict: the best validated ones, or the last.

        Every rank must call this, although only rank 0 evaluates.
        """
        best = self.protection.monitor.best_score
        validated_steps = self.protection.run.history().loss("validation").steps
        if best is None or best.step in (0, self.done) or best.step not in validated_steps:
            with self.session.without_peer_timeout():
                eval_callback.on_train_end(self.done)
        else:
            with self.protection.use_best_weights() as step, self.session.without_peer_timeout():
                eval_callback.on_train_end(step or 0)
            with self.session.without_peer_timeout():
                eval_callback.measure_last_training_fit(self.done, best.step)

    def iterate_with_hooks(
        self, before_step: Callable[[int], bool], on_end: Callable[[], None]
    ) -> Generator[int, None, None]:
        """Yield the number of each step to take, and save the result when training ends.

        Args:
            before_step: Called with the next step's number. It returns True if it ran a
                validation, after which training may stop early.
            on_end: Called between the final save and the last checkpoint, unless a signal
                interrupted the training.

        Raises:
            StopTraining: A signal interrupted the training, or it diverged.
        """
        protection = self.protection
        total = self._training.total
        with protection.training_loop() as is_resuming:
            if is_resuming:
                self._training.resume(self.done, protection.restored_state["loop"])
            try:
                while True:
                    if self.is_paused:
                        self.stop(PAUSE_REASON)
                    protection.stop_if_due(total)
                    if protection.save_checkpoint_if_due(total):
                        self._deduplicate_weights()
                    if before_step(self.done + 1):
                        protection.stop_if_due(total)
                    yield self.done + 1
                    is_save_due = protection.end_step()
                    if is_save_due:
                        with protection.warn_on_save_error("the adapter"):
                            self._save_weights(final=False)
            except StopTraining as stop:
                protection.end_training(stop)
                is_interrupted = stop.status == "interrupted"
                self._finish(on_end, is_interrupted=is_interrupted)
                if is_interrupted:
                    raise

    def _finish(self, on_end: Callable[[], None], *, is_interrupted: bool) -> None:
        """Save the final weights, call `on_end` unless interrupted, and save a last checkpoint."""
        is_out_of_patience = self.protection.monitor.patience.is_exhausted
        self.is_resumable = self.done < self._training.total and not is_out_of_patience
        with contextlib.ExitStack() as stack:
            # Both callbacks run even if rank 0 cannot save, since the other ranks wait in them.
            stack.callback(self._save_last_checkpoint)
            if not is_interrupted:
                stack.callback(on_end)
            self._save_final_weights(is_interrupted=is_interrupted)

    def _save_final_weights(self, *, is_interrupted: bool) -> None:
        """Save the final weights on rank 0, and raise UsageError if that fails."""
        folder = self.folder
        if folder is None:
            return
        # After a signal the trainer alone would save nothing, so this save must lose nothing.
        if is_interrupted and not folder.can_save_without_loss(self.done):
            return
        try:
            with self.session.without_peer_timeout():
                self._save_weights(final=True)
        except SAVE_ERRORS as error:
            raise UsageError(
                f"cannot save the final weights in {folder.path}: {describe_save_error(error)}"
            ) from error

    def _save_last_checkpoint(self) -> None:
        if self.protection.save_checkpoint():
            self._deduplicate_weights()

    def _save_weights(self, *, final: bool) -> None:
        """Write the trainer's files to the adapter folder, and log an intermediate save."""
        if self.folder is None:
            return
        step = self.done
        weights = get_trainable_weights(self._training.model)
        size = sum(array.nbytes for array in weights.values())
        write = functools.partial(
            self._training.write_files,
            numbered=None if final else step,
            config=self.protection.config,
        )
        checksum = self.folder.save(write, step, size, final=final)
        if not final:
            self.protection.run.journal.append(Saved(step, checksum))

    def _deduplicate_weights(self) -> None:
        if self.folder is not None:
            self.folder.deduplicate_weights()

    def _sync_best_if_changed(self, step: int, values: dict[str, float]) -> None:
        """After each report, copy any new best weights to the adapter folder's `best/`."""
        best = self.protection.monitor.best_score
        if self.folder is not None and best is not None and best is not self._synced_best:
            self._synced_best = best
            with self.session.without_peer_timeout():
                self.folder.sync_best()

    def _check_monitor_once(self) -> None:
        """Check `--monitor` as soon as a training and a validation report have shown the keys."""
        if self._has_checked_monitor:
            return
        keys = self.protection.run.keys()
        if find_loss_key(keys, "train") and find_loss_key(keys, "validation"):
            self._has_checked_monitor = True
            check_monitor(self._config, keys)
