"""mlx-lm's fine-tune, from its settings to its `Run`."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mlx_report.evaluation.tasks import ScoringConfig
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.settings import FLAGS, LoraTrainingConfig, config_from_flags
from mlx_report.integrations.mlx_lm.settings_checks import (
    check_settings,
    check_split_size,
    check_trainable,
    convert_epochs_to_iters,
)
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.patching import TrainerMismatchError
from mlx_report.integrations.trainer_protocol import StartJob, TrainerIntegration, TrainingJob
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.training.adapter_folder import warn_of_overwriting
from mlx_report.training.launch import Launch
from mlx_report.training.lora.loop import FineTuneLoop
from mlx_report.training.lora.reports import has_grad_norm, recurring_keys, test_report
from mlx_report.training.lora.test_only import test_alone
from mlx_report.training.steps import check_monitor
from mlx_report.utils.files import compute_checksum
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, VAL_SCORE, MonitoredMetric
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import find_non_finite, load_arrays

Started = TypeVar("Started")

# mlx-lm is patched for the whole process, and shuffles with NumPy's one global generator.
_one_at_a_time = threading.RLock()


def _parse(argv: list[str], stored: dict[str, Any], start: StartJob) -> None:
    settings = config_from_flags(argv, stored)
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # as in mlx_lm.lora
    if settings.train:
        train(settings, start)
    else:
        check_settings(settings)
        test_alone(settings)


def train(
    settings: LoraTrainingConfig,
    start: Callable[[TrainingJob[Launch]], Started],
    *,
    caller_logs_metrics: bool = False,
) -> Started:
    """`caller_logs_metrics` says that the caller may log keys of its own into the run."""
    for problem in settings.problems if get_rank() == 0 else ():
        warn(problem.message)
    check_settings(settings)
    monitored = None if caller_logs_metrics else settings
    _check_monitor(monitored, validates=True, has_grad_norm=True)
    scoring = ScoringConfig.of(settings, settings.scorer)
    settings = _with_its_scorers_file(convert_epochs_to_iters(settings))
    deciding = VAL_SCORE if settings.scorer else VAL_ANSWER_LOSS
    job = TrainingJob[Launch](
        settings,
        Path(settings.adapter_path, WEIGHTS_FILE),
        lambda launch: _FineTune(settings, scoring, launch, monitored).run(),
        MonitoredMetric(deciding.key, deciding.mode),
        callbacks=hooks.registered_callbacks(),
        can_revalidate=True,
    )
    with _one_at_a_time:
        return start(job)


def _with_its_scorers_file(settings: LoraTrainingConfig) -> LoraTrainingConfig:
    """So that a resume finds the file from anywhere, and sees if it has changed."""
    file, _, function = (settings.scorer or "").rpartition(":")
    if not file:
        return settings
    path = Path(file).expanduser().resolve()
    return settings.with_changes(
        scorer=f"{path}:{function}", scorer_checksum=compute_checksum(path)
    )


def _check_monitor(monitored: LoraTrainingConfig | None, **reported: bool) -> None:
    if monitored is not None:
        check_monitor(monitored, recurring_keys(monitored, **reported))


class _FineTune:
    """The protected run and, if this mlx-lm rules that out, the plain one in its place."""

    def __init__(
        self,
        settings: LoraTrainingConfig,
        scoring: ScoringConfig,
        launch: Launch,
        monitored: LoraTrainingConfig | None,
    ) -> None:
        self._settings, self._launch, self._monitored = settings, launch, monitored
        self._scoring = scoring
        self._step: int | None = None  # None until training begins
        self._loop: FineTuneLoop | None = None  # after a protected training

    def run(self) -> None:
        settings = self._settings
        if get_rank() == 0:
            if self._launch.point is None:
                every = abs(settings.save_every)
                saves = range(every, settings.iters + 1, every)
                warn_of_overwriting(Path(settings.adapter_path), saves)
            print_line(escape_unprintable(f"Loading {Masker().mask_text(settings.model)}"))
        try:
            hooks.run(settings.to_mlx_lm_args(), self._train, self._report_test)
        except TrainerMismatchError as mismatch:
            self._run_plain(mismatch)
        except (OSError, ValueError) as error:
            if self._step is not None or isinstance(error, UsageError):
                raise
            raise UsageError(f"mlx-lm could not start: {describe_error(error)}") from error

    def _train(self, training: TrainCall) -> None:
        check_split_size("train", len(training.train_set), self._settings)
        check_split_size("valid", len(training.val_set), self._settings)
        check_trainable(training, self._settings)
        validates = bool(len(training.val_set) and self._settings.val_batches)
        if self._settings.scorer and not validates:
            raise UsageError("--scorer needs a validation set")
        _check_monitor(self._monitored, validates=validates, has_grad_norm=has_grad_norm(training))
        self._step = 0
        loop = FineTuneLoop(training, self._settings, self._scoring, self._launch.reporter)
        self._launch.protect(loop)
        self._step, self._loop = loop.step, loop
        if self._settings.test:
            self._launch.session.stop_if_signalled(self._step)

    def _report_test(self, loss: float, measure_again: Callable[[], float]) -> None:
        """mlx-lm tests the last weights. The best, which people go on to use, get the same test."""
        reporter = self._launch.reporter
        reporter.log(test_report(loss), self._step or 0)
        if self._loop is not None:
            with self._loop.best_in_place() as step:
                if step is not None:
                    best_loss = loss if step == self._step else measure_again()
                    reporter.log({"best_test_loss": best_loss}, step)

    def _run_plain(self, mismatch: TrainerMismatchError) -> None:
        """From the start, so that nothing that we did before the mismatch reaches the weights."""
        launch, settings = self._launch, self._settings
        reports = launch.fall_back(
            f"mlx-lm {hooks.installed_version()} differs from the supported {hooks.SUPPORTED_VERSION} ({mismatch})"
        )
        launch.start_over()
        self._step = max(settings.iters, 0)
        callback = ReportCorrector(reports, abs(settings.steps_per_report))
        hooks.run_plain(settings.to_mlx_lm_args(), callback, self._report_test)
        if settings.iters > 0 and not reports.count:
            warn("this mlx-lm never called its callback, so the run has no reports")
        weights = Path(settings.adapter_path, WEIGHTS_FILE)
        if weights.exists() and (name := find_non_finite(load_arrays(str(weights)))):
            raise StopTraining(f"the saved weights {name} are not finite", "diverged")


TRAINER = TrainerIntegration(LoraTrainingConfig, FLAGS, _parse)
