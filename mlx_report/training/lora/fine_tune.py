"""The `lora` launcher: check the settings, and run mlx-lm's fine-tune as a training job."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mlx_report.evaluation.tasks import ScoringConfig
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.compatibility import TrainerMismatchError
from mlx_report.integrations.mlx_lm.settings import (
    FLAGS,
    LoraTrainingConfig,
    build_parser,
    config_from_flags,
)
from mlx_report.integrations.mlx_lm.settings_checks import (
    check_settings,
    check_split_size,
    check_trainable,
    convert_epochs_to_iters,
)
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.sweep_trial import SweepTrial
from mlx_report.integrations.trainer_protocol import StartJob, TrainerIntegration, TrainingJob
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.trained_rows import read_trained_rows
from mlx_report.training.adapter_folder import warn_about_overwritten_saves
from mlx_report.training.launch import Launch
from mlx_report.training.lora.grad_norm import can_measure_grad_norm
from mlx_report.training.lora.loop import FineTuneLoop
from mlx_report.training.lora.reports import build_test_report, list_monitorable_keys
from mlx_report.training.lora.test_only import build_leak_report, run_test_only
from mlx_report.training.steps import check_monitor
from mlx_report.utils.files import compute_checksum
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, VAL_SCORE, MonitoredMetric
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import find_non_finite, load_arrays

LaunchResult = TypeVar("LaunchResult")

# Only one fine-tune can run at a time, because mlx-lm is patched for the whole process, and it
# shuffles with NumPy's global generator.
_fine_tune_lock = threading.RLock()


def _run_command_line(argv: list[str], stored_settings: dict[str, Any], start: StartJob) -> None:
    """Parse the flags, on top of a resumed run's stored settings, and train or only test."""
    trial = SweepTrial(build_parser(), is_resuming=bool(stored_settings))
    config = config_from_flags(trial.rewrite_arguments(argv), stored_settings)
    config = config.with_changes(**trial.get_changes(config.values))
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # As in mlx_lm.lora.
    if config.train:
        train(config, start)
    else:
        check_settings(config)
        run_test_only(config)


def train(
    config: LoraTrainingConfig,
    start: Callable[[TrainingJob[Launch]], LaunchResult],
    *,
    caller_logs_metrics: bool = False,
) -> LaunchResult:
    """Check the settings, build the fine-tuning job, and return the result of `start(job)`.

    Args:
        caller_logs_metrics: The caller may log its own metrics into the run, so `--monitor` is
            allowed to name any metric.

    Raises:
        UsageError: The settings, the model or the data cannot be used.
    """
    if get_rank() == 0:
        for problem in config.problems:
            warn(problem.message)
    check_settings(config)
    if not caller_logs_metrics:
        # Fail before the model loads. The check is repeated once the data and model are known.
        keys = list_monitorable_keys(config, has_validation=True, has_grad_norm=True)
        check_monitor(config, keys)
    scoring = ScoringConfig.from_training_config(config, config.scorer)
    config = _resolve_scorer_file(convert_epochs_to_iters(config))
    default_monitor = VAL_SCORE if config.scorer else VAL_ANSWER_LOSS

    def load_and_train(launch: Launch) -> None:
        _FineTune(config, scoring, launch, checks_monitor=not caller_logs_metrics).run()

    job = TrainingJob[Launch](
        training_config=config,
        weights=Path(config.adapter_path, WEIGHTS_FILE),
        load=load_and_train,
        objective=MonitoredMetric(default_monitor.key, default_monitor.mode),
        callbacks=hooks.get_registered_callbacks(),
        can_revalidate=True,
    )
    with _fine_tune_lock:
        return start(job)


def _resolve_scorer_file(config: LoraTrainingConfig) -> LoraTrainingConfig:
    """Give a custom scorer's file an absolute path and a checksum in the config.

    A resume can then find the file from any directory, and detect that it has changed.
    """
    file, _, function = (config.scorer or "").rpartition(":")
    if not file:
        return config
    path = Path(file).expanduser().resolve()
    return config.with_changes(scorer=f"{path}:{function}", scorer_checksum=compute_checksum(path))


class _FineTune:
    """Runs mlx-lm with our training loop, or unmodified if its version is incompatible."""

    def __init__(
        self,
        config: LoraTrainingConfig,
        scoring: ScoringConfig,
        launch: Launch,
        *,
        checks_monitor: bool,
    ) -> None:
        self._config = config
        self._scoring = scoring
        self._launch = launch
        self._checks_monitor = checks_monitor
        self._step: int | None = None  # None until training begins.
        self._loop: FineTuneLoop | None = None  # Set after our own loop has finished.

    def run(self) -> None:
        """Have mlx-lm load the model and the data, train, and test if `--test` is set."""
        config = self._config
        if get_rank() == 0:
            if self._launch.resume_point is None:
                interval = abs(config.save_every)
                save_steps = range(interval, config.iters + 1, interval)
                warn_about_overwritten_saves(Path(config.adapter_path), save_steps)
            print_line(escape_unprintable(f"Loading {Masker().mask_text(config.model)}"))
        try:
            hooks.run(config.to_mlx_lm_args(), self._train, self._report_test_loss)
        except TrainerMismatchError as mismatch:
            self._run_unprotected(mismatch)
        except (OSError, ValueError) as error:
            if self._step is not None or isinstance(error, UsageError):
                raise
            raise UsageError(f"mlx-lm could not start: {describe_error(error)}") from error

    def _train(self, call: TrainCall) -> None:
        """Check the loaded model and data, and run our loop in place of mlx-lm's `train`."""
        config = self._config
        check_split_size("train", len(call.train_set), config)
        check_split_size("valid", len(call.val_set), config)
        check_trainable(call, config)
        has_validation = bool(len(call.val_set) and config.val_batches)
        if config.scorer and not has_validation:
            raise UsageError("--scorer needs a validation set")
        if self._checks_monitor:
            keys = list_monitorable_keys(
                config, has_validation=has_validation, has_grad_norm=can_measure_grad_norm(call)
            )
            check_monitor(config, keys)
        self._step = 0
        loop = FineTuneLoop(
            call=call, config=config, scoring=self._scoring, reporter=self._launch.reporter
        )
        self._launch.protect(loop)
        self._step = loop.step
        self._loop = loop
        if config.test:
            self._launch.session.stop_if_signalled(self._step)

    def _report_test_loss(self, loss: float, run_test_again: Callable[[], float]) -> None:
        """Log mlx-lm's test loss of the last weights, and test the best weights too.

        The best weights are the ones that people go on to use.
        """
        reporter = self._launch.reporter
        report = build_test_report(loss)
        if get_rank() == 0 and reporter.path is not None:
            trained = read_trained_rows(reporter.path).tables
            report |= build_leak_report(self._config, trained, StoredRun(reporter.path))
        reporter.log(report, self._step or 0)
        if self._loop is None:
            return
        with self._loop.use_best_weights() as best_step:
            if best_step is not None:
                best_loss = loss if best_step == self._step else run_test_again()
                reporter.log({"best_test_loss": best_loss}, best_step)

    def _run_unprotected(self, mismatch: TrainerMismatchError) -> None:
        """Train with plain mlx-lm, and only forward its reports.

        It starts from step 0, so that nothing done before the mismatch affects the weights.
        """
        config = self._config
        fallback = self._launch.fall_back(mismatch.problem, mismatch.remedy)
        self._launch.discard_progress()
        self._step = max(config.iters, 0)
        callback = ReportCorrector(fallback, abs(config.steps_per_report))
        hooks.run_plain(config.to_mlx_lm_args(), callback, self._report_test_loss)
        if config.iters > 0 and not fallback.train_report_count:
            warn("this mlx-lm never called its callback, so the run has no reports")
        weights_file = Path(config.adapter_path, WEIGHTS_FILE)
        if weights_file.exists():
            non_finite = find_non_finite(load_arrays(str(weights_file)))
            if non_finite:
                raise StopTraining(f"the saved weights {non_finite} are not finite", "diverged")


TRAINER = TrainerIntegration(
    training_config=LoraTrainingConfig, flags=FLAGS, parse=_run_command_line
)
