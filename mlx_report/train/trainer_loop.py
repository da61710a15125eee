"""A trainer's loop under a `Protector`, with its saves going to the adapter folder."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.callback import StopTraining, TrainingCallback
from ..core.config import plain_config
from ..core.messages import UsageError, notify
from ..core.objective import loss_key
from ..core.ranks import get_rank
from ..protection.divergence import LossWatch
from ..protection.loop import Loop
from ..protection.protector import Protector
from ..protection.weights import save_arrays, trainable_weights
from ..store.base import Base
from ..store.events import Saved
from ..store.files import write_json
from ..store.layout import ADAPTER_CONFIG, WEIGHTS, numbered_name
from ..system.secrets import Masker
from ..trainers.base_model import identify_base
from ..trainers.relabel import Relabelled
from ..trainers.step_bar import StepBar
from .launch import Launch, check_monitor


class TrainerLoop(Loop):
    """What the three trainers' loops share.

    Args:
        training: An adapter's `Training`, with `model`, `optimizer`, `args` and `adapter_config`.
    """

    frozen_weights_can_change = False

    def __init__(self, launch: Launch, training: Any, steps_per_update: int) -> None:
        self.launch, self.training, recipe = launch, training, launch.recipe
        self.supervisor, self.steps_per_update = launch.supervisor, steps_per_update
        self.keeps_checkpoints = not recipe.no_checkpoints
        config = plain_config(training.adapter_config)
        self.adapter_config = Masker(config).settings(config)
        self.total: int = training.args.iters
        self.protector = Protector(
            training.model,
            training.optimizer,
            launch.reporter,
            resume=launch.point,
            save_every=abs(training.args.steps_per_save),
            early_stop=recipe.early_stop,
            max_minutes=recipe.max_minutes,
            keep_best=not recipe.no_keep_best,
            loop=self,
        )

    @contextlib.contextmanager
    def protected(self, base: Base | None = None) -> Iterator[None]:
        """`base` is for a trainer that has seen it before its adapter was added."""
        base = base or identify_base(self.launch.recipe.model)
        self.launch.refuse_another_base(base)
        with self.protector:
            self.launch.begin_training(base)
            yield

    def write_files(self, folder: Path, numbered: int | None) -> None:
        """The files of one save, as mlx-lm writes them."""
        weights = trainable_weights(self.training.model)
        for name in [WEIGHTS] if numbered is None else [WEIGHTS, numbered_name(numbered)]:
            save_arrays(folder / name, weights)
        write_json(folder / ADAPTER_CONFIG, self.adapter_config)

    def save(self, step: int) -> None:
        self._save(step, final=False)

    def checkpointed(self) -> None:
        if self.launch.folder is not None:
            self.launch.folder.share_bytes()

    def best_changed(self) -> None:
        if self.launch.folder is not None:
            self.launch.folder.show_best()

    def wrap_up(self, ending: StopTraining, step: int) -> None:
        """Raises UsageError if the final weights cannot be saved."""
        launch, folder = self.launch, self.launch.folder
        launch.can_go_further = step < self.total and not self.protector.is_out_of_patience
        # At a signal the trainer alone would save nothing, so that save must replace nothing.
        unasked = ending.status == "interrupted"
        if folder is None or (unasked and not (folder.is_ours and step > folder.saved_step)):
            return
        try:
            with launch.supervisor.signals.waiting_for_no_peer():
                self._save(step, final=True)
        except OSError as error:
            where = launch.job.weights.parent
            raise UsageError(
                f"cannot save the final weights in {where}: {error.strerror}"
            ) from error

    def _save(self, step: int, *, final: bool) -> None:
        if self.launch.folder is not None:
            size = sum(array.nbytes for array in trainable_weights(self.training.model).values())
            write = functools.partial(self.write_files, numbered=None if final else step)
            checksum = self.launch.folder.save(write, step, size, final=final)
            if not final:
                self.launch.reporter.chain_link.started().journal.append(Saved(step, checksum))


class BarLoop(TrainerLoop):
    """The loop of a trainer that validates and reports by itself, and counts with a `StepBar`."""

    def __init__(self, launch: Launch, training: Any, reports: Relabelled) -> None:
        super().__init__(launch, training, training.args.gradient_accumulation_steps)
        self.reports, self._knows_its_keys = reports, False

    def state_dict(self) -> dict[str, Any]:
        return self.reports.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reports.resume(self.protector.step, state)

    def before_step(self, step: int) -> bool:
        """Only its first reports show which keys such a trainer has."""
        if not self._knows_its_keys:
            keys = self.launch.reporter.chain_link.started().keys()
            self._knows_its_keys = bool(loss_key(keys, "train") and loss_key(keys, "validation"))
            if self._knows_its_keys:
                check_monitor(self.launch.recipe, keys)
        return False

    @contextlib.contextmanager
    def counting(self, bar: StepBar, trainer: str, *, resumes_exactly: bool) -> Iterator[None]:
        """Within this, call the trainer's training function."""

        def check_hook() -> None:
            if not bar.is_ours:
                self.launch.fall_back(f"this {trainer} counts its steps in another way")

        if self.launch.point is not None and not resumes_exactly and get_rank() == 0:
            notify("this mode resumes with its weights and optimizer, but not bit for bit")
        self.reports.before_first_report = check_hook
        with self.protected(), bar.counting(self.protector.steps(self.total), self.protector.step):
            yield


class PlainReports(TrainingCallback):
    """For a trainer that runs on its own: passes reports on, and ends a loss that stays NaN."""

    def __init__(self, reporter: TrainingCallback) -> None:
        self._reporter, self._losses = reporter, LossWatch(None)
        self.count = 0

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self.count += 1
        self._reporter.on_train_loss_report(train_info)
        self._losses.note(train_info["iteration"], float(train_info.get("train_loss", 0)))
        self._losses.stop_if_diverged(train_info["iteration"])

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._reporter.on_val_loss_report(val_info)
