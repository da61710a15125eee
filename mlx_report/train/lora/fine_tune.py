"""mlx-lm's fine-tune, from its settings to its `Run`."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.callback import StopTraining
from ...core.formatting import printable
from ...core.messages import UsageError, describe, notify, say
from ...core.ranks import gather, get_rank
from ...data.splits import data_fingerprints
from ...protection.checkpoints import best_in_place
from ...protection.weights import first_non_finite, load_arrays
from ...store.files import remove
from ...store.layout import BEST, WEIGHTS
from ...store.run import Run
from ...system.secrets import Masker
from ...trainers.mlx_lm import stock
from ...trainers.mlx_lm.dead_settings import refuse_the_untrainable
from ...trainers.mlx_lm.epochs import with_iters
from ...trainers.mlx_lm.refusals import check_size, refuse_the_impossible
from ...trainers.mlx_lm.settings import FineTuneSettings, from_flags
from ...trainers.mlx_lm.training import Training
from ...trainers.patching import Mismatch
from ...trainers.relabel import Relabelled
from ...writing.chaining import links
from ..adapter_folder import warn_of_overwriting
from ..launch import Caller, Job, Launch, check_monitor
from ..trainer_loop import PlainReports
from .loop import FineTuneLoop
from .reports import has_grad_norm, recurring_keys, test_report
from .testing import test_alone

RECIPE = FineTuneSettings

# mlx-lm is patched for the whole process, and shuffles with NumPy's one global generator.
_one_at_a_time = threading.RLock()


def main(argv: list[str], caller: Caller, stored: dict[str, Any]) -> None:
    """The command. `stored` are the settings of a run that is being resumed."""
    settings = from_flags(argv, stored)
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # as in stock.lora
    if settings.train:
        train(settings, caller)
    else:
        refuse_the_impossible(settings)
        test_alone(settings)


def train(settings: FineTuneSettings, caller: Caller) -> Run:
    for problem in settings.problems if get_rank() == 0 else ():
        notify(problem.message)
    refuse_the_impossible(settings)
    _check_monitor(settings, caller, validates=True, has_grad_norm=True)
    settings = with_iters(settings)
    settings = settings.changed(**data_fingerprints(None if settings.hf_dataset else settings.data))
    weights = Path(settings.adapter_path) / WEIGHTS
    job = Job("lora", settings, weights, stock.registered_callbacks(), rescores=True)
    with _one_at_a_time:
        launch = Launch(job, caller)
        return launch.run(_FineTune(settings, launch).run)


def _check_monitor(settings: FineTuneSettings, caller: Caller, **reported: bool) -> None:
    if not links(caller.callback):  # A reporter of the caller's can log any key into the run.
        check_monitor(settings, recurring_keys(settings, **reported))


class _FineTune:
    """The protected run and, if this mlx-lm rules that out, the plain one in its place."""

    def __init__(self, settings: FineTuneSettings, launch: Launch) -> None:
        self._settings, self._launch = settings, launch
        self._step: int | None = None  # None until training begins
        self._model: Any = None  # after a protected training

    def run(self) -> None:
        settings = self._settings
        if get_rank() == 0:
            if self._launch.point is None:
                every = abs(settings.save_every)
                saves = range(every, settings.iters + 1, every)
                warn_of_overwriting(Path(settings.adapter_path), saves)
            say(printable(f"Loading {Masker().text(settings.model)}"))
        try:
            stock.run(settings.for_mlx_lm(), self._train, self._report_test)
        except Mismatch as mismatch:
            self._run_plain(mismatch)
        except (OSError, ValueError) as error:
            if self._step is not None or isinstance(error, UsageError):
                raise
            raise UsageError(f"mlx-lm could not start: {describe(error)}") from error

    def _train(self, training: Training) -> None:
        check_size("train", len(training.train_set), self._settings)
        check_size("valid", len(training.val_set), self._settings)
        refuse_the_untrainable(training, self._settings)
        validates = bool(len(training.val_set) and self._settings.val_batches)
        norm = has_grad_norm(training)
        _check_monitor(self._settings, self._launch.caller, validates=validates, has_grad_norm=norm)
        self._step = 0
        self._step = FineTuneLoop(self._launch, training, self._settings).run()
        self._model, supervisor = training.model, self._launch.supervisor
        if self._settings.test and (late := int(gather([supervisor.signals.received]).max())):
            supervisor.signals.received = late  # No test set now.
            supervisor.ending = StopTraining(f"by a signal at step {self._step:,}", "interrupted")
            raise supervisor.ending

    def _report_test(self, loss: float, measure_again: Callable[[], float]) -> None:
        """mlx-lm tests the last weights. The best, which people go on to use, get the same test."""
        reporter = self._launch.reporter
        reporter.log(test_report(loss), self._step or 0)
        if self._model is not None and reporter.path is not None:
            job = self._launch.supervisor.job
            with best_in_place(self._model, reporter.path / BEST, job) as step:
                if step is not None:
                    best_loss = loss if step == self._step else measure_again()
                    reporter.log({"best_test_loss": best_loss}, step)

    def _run_plain(self, mismatch: Mismatch) -> None:
        """From the start, so that nothing that we did before the mismatch reaches the weights."""
        launch, settings = self._launch, self._settings
        launch.fall_back(
            f"mlx-lm {stock.version()} differs from the supported {stock.SUPPORTED} ({mismatch})"
        )
        run = launch.reporter.chain_link.started()
        if run.last_step >= 0:
            run.resume_at(0)
            remove(run.info.path / BEST)
        if launch.folder is not None:
            launch.folder.show_best()
        reports, self._step = PlainReports(launch.reporter), max(settings.iters, 0)
        callback = Relabelled(reports, abs(settings.steps_per_report))
        stock.run_plain(settings.for_mlx_lm(), callback, self._report_test)
        if settings.iters > 0 and not reports.count:
            notify("this mlx-lm never called its callback, so the run has no reports")
        weights = launch.job.weights
        if weights.exists() and (name := first_non_finite(load_arrays(str(weights)))):
            raise StopTraining(f"the saved weights {name} are not finite", "diverged")
