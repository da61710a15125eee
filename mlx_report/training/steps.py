"""A trainer's steps under protection, with its saves going to the adapter folder.

The metric that is to choose a training's best weights.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence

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


def check_monitor(training_config: TrainingConfig, keys: Sequence[str]) -> None:
    """Raises UsageError unless `--monitor` is among them. It would keep no best, all night."""
    if training_config.monitor and training_config.monitor not in keys:
        has_validation = any(infer_split(key) == "validation" for key in keys)
        why = "" if has_validation else ", which has no validation"
        raise UsageError(
            f"--monitor {training_config.monitor} is not reported by this training{why}. Choose from "
            f"{', '.join(keys)}"
        )


class ProtectedSteps:
    """Only rank 0 has a `folder`.

    Attributes:
        can_go_further: They have ended short of the total, and a resume would go on.
    """

    def __init__(
        self,
        training: PreparedTraining,
        training_config: TrainingConfig,
        protection: Protection,
        session: RunSession,
        folder: AdapterFolder | None,
        evaluator: EvalCallback | None,
    ) -> None:
        self.protection, self.session, self.folder = protection, session, folder
        self._training, self._training_config, self._evaluator = (
            training,
            training_config,
            evaluator,
        )
        self._shown = protection.monitor.best_score
        self._knows_the_keys = self.can_go_further = False
        if folder is not None:
            folder.show_best()
            protection.run.observers.append(self._show_a_new_best)

    @property
    def done(self) -> int:
        return self.protection.step

    def stop(self, reason: str) -> None:
        self.protection.stop_conditions.request(StopTraining(reason))

    def measure(self, step: int) -> dict[str, float]:
        with self.session.without_peer_timeout(), preserve_random_state():
            return self._evaluator.on_validation(step) if self._evaluator else {}

    def __iter__(self) -> Iterator[int]:
        return self.around(self._before_a_trainers_step, self._evaluate_at_the_end)

    def _before_a_trainers_step(self, step: int) -> bool:
        if step == 1 and self._evaluator:
            with self.session.without_peer_timeout(), preserve_random_state():
                self._evaluator.on_train_begin()
        self._check_the_monitor()
        return False

    def _evaluate_at_the_end(self) -> None:
        if not self.session.group and self._evaluator:
            with preserve_random_state():
                self.finish_evaluating(self._evaluator)

    def finish_evaluating(self, evaluator: EvalCallback) -> None:
        """Evaluate the weights that the verdict will be of: the best validated, or the last.

        Every rank has to call it, though only rank 0 evaluates.
        """
        best = self.protection.monitor.best_score
        validated = self.protection.run.history().loss("validation").steps
        if best is None or best.step in (0, self.done) or best.step not in validated:
            with self.session.without_peer_timeout():
                evaluator.on_train_end(self.done)
        elif self.session.group or evaluator.needs_shuffled_losses():
            with self.protection.use_best_weights() as step, self.session.without_peer_timeout():
                evaluator.on_train_end(step or 0)

    def around(
        self, before_step: Callable[[int], bool], at_the_end: Callable[[], None]
    ) -> Generator[int, None, None]:
        """For a trainer whose validating we do.

        Args:
            before_step: Returns True if it validated, after which training may stop.
            at_the_end: Called between the final save and the last checkpoint, unless a signal came.
        """
        protection, total = self.protection, self._training.total
        with protection.training_loop() as is_resuming:
            if is_resuming:
                self._training.resume(self.done, protection.restored_state["loop"])
            try:
                while True:
                    protection.stop_if_due(total)
                    if protection.save_checkpoint_if_due(total):
                        self._share_bytes()
                    if before_step(self.done + 1):
                        protection.stop_if_due(total)
                    yield self.done + 1
                    if protection.end_step():
                        with protection.warn_on_save_error("the adapter"):
                            self._save(final=False)
            except StopTraining as ending:
                protection.end_training(ending)
                self._wrap_up(ending.status == "interrupted", at_the_end)
                if ending.status == "interrupted":
                    raise

    def _wrap_up(self, is_interrupted: bool, at_the_end: Callable[[], None]) -> None:
        is_out_of_patience = self.protection.monitor.patience.is_exhausted
        self.can_go_further = self.done < self._training.total and not is_out_of_patience
        with contextlib.ExitStack() as stack:
            # These follow even if rank 0 cannot save, since the other ranks wait for it in both.
            stack.callback(self._last_checkpoint)
            if not is_interrupted:
                stack.callback(at_the_end)
            self._save_the_result(is_interrupted)

    def _save_the_result(self, is_interrupted: bool) -> None:
        """Raises UsageError if the final weights cannot be saved."""
        folder = self.folder
        # At a signal the trainer alone would save nothing, so that save must replace nothing.
        if folder is None or (is_interrupted and not folder.would_only_gain(self.done)):
            return
        try:
            with self.session.without_peer_timeout():
                self._save(final=True)
        except SAVE_ERRORS as error:
            raise UsageError(
                f"cannot save the final weights in {folder.path}: {describe_save_error(error)}"
            ) from error

    def _last_checkpoint(self) -> None:
        if self.protection.save_checkpoint():
            self._share_bytes()

    def _save(self, *, final: bool) -> None:
        if self.folder is None:
            return
        step, training = self.done, self._training
        size = sum(array.nbytes for array in get_trainable_weights(training.model).values())
        write = functools.partial(
            training.write_files, numbered=None if final else step, config=self.protection.config
        )
        checksum = self.folder.save(write, step, size, final=final)
        if not final:
            self.protection.run.journal.append(Saved(step, checksum))

    def _share_bytes(self) -> None:
        if self.folder is not None:
            self.folder.share_bytes()

    def _show_a_new_best(self, step: int, values: dict[str, float]) -> None:
        best = self.protection.monitor.best_score
        if self.folder is not None and best is not None and best is not self._shown:
            self._shown = best
            with self.session.without_peer_timeout():
                self.folder.show_best()

    def _check_the_monitor(self) -> None:
        """Only its first reports show which keys a trainer has."""
        if not self._knows_the_keys:
            keys = self.protection.run.keys()
            self._knows_the_keys = bool(
                find_loss_key(keys, "train") and find_loss_key(keys, "validation")
            )
            if self._knows_the_keys:
                check_monitor(self._training_config, keys)
