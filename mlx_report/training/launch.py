"""Run a training job for a launcher command, from locking its adapter folder to its summary."""

import contextlib
import gc
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.callbacks.delivery import notifications
from mlx_report.callbacks.delivery.live_page import LivePage, PageWriter
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.protection.divergence import DivergenceDetector
from mlx_report.callbacks.protection.protection import Protection, ProtectionPolicy
from mlx_report.callbacks.protection.resuming import ResumePoint, decide_on_rank_zero
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.registry import build_reporter
from mlx_report.callbacks.reporter import Reporter
from mlx_report.data.trained_rows import compute_data_fingerprint
from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.trackers.wandb import read_sweep_trial
from mlx_report.integrations.trainer_protocol import PreparedTraining, TrainingJob
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.layout import RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import keep_starting_weights
from mlx_report.training.adapter_folder import (
    AdapterFolder,
    ResumeKind,
    lock_adapter_folder,
    make_room_to_start,
)
from mlx_report.training.eval_callback import create_eval_callback
from mlx_report.training.resume import (
    check_base_model,
    find_resume_point,
    warn_about_interrupted_run,
)
from mlx_report.training.steps import ProtectedSteps
from mlx_report.utils.config import to_json_config
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError, describe_error, print_line, warn
from mlx_report.utils.metrics import VALIDATION_LOSS
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.mac import keep_awake
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status, TrainingCallback
from mlx_report.utils.training_config import Role, TrainingConfig, to_flag


class FallbackCallback(TrainingCallback):
    """Forwards the reports of a trainer that runs unprotected, and stops it if its loss stays NaN.

    Attributes:
        train_report_count: How many training reports have arrived.
    """

    def __init__(self, reporter: TrainingCallback) -> None:
        self._reporter = reporter
        self._divergence = DivergenceDetector(None)
        self.train_report_count = 0

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self.train_report_count += 1
        self._reporter.on_train_loss_report(train_info)
        step = train_info["iteration"]
        self._divergence.record_loss(step, float(train_info.get("train_loss", 0)))
        self._divergence.stop_if_diverged(step)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._reporter.on_val_loss_report(val_info)


@dataclass(frozen=True)
class LaunchContext:
    """What the command line or the Python API passes to a `Launch`, besides the job itself.

    Attributes:
        show_run_summary: Prints the run's summary on rank 0, once it has ended.
        write_page: Writes the run's HTML report while it trains.
        command: The command line, or None if called from Python. A second Ctrl-C may end the
            process only for a command line.
        callback: The user's callback, which gets each report after the journal does.
        chosen_run: The run to resume, instead of the one that owns the adapter folder.
    """

    show_run_summary: Callable[[StoredRun], None]
    write_page: PageWriter
    command: list[str] | None = None
    callback: TrainingCallback | None = None
    chosen_run: StoredRun | None = None


class Launch:
    """Runs one training job as a new or resumed run. It is the trainer's `TrainingHost`.

    Args:
        launcher: The name of the launcher command, such as "lora".

    Attributes:
        resume_point: The checkpoint to resume from, or None for a new run. It is set by `run`.

    Raises:
        UsageError: A limit or a reporting setting is invalid.
    """

    def __init__(self, launcher: str, job: "TrainingJob[Launch]", context: LaunchContext) -> None:
        self._launcher = launcher
        self._job = job
        self._context = context
        self._adapter_path = job.weights.parent
        self._config = _add_data_fingerprint(job.training_config)
        json_config = to_json_config(self._config.values)
        _check_positive("--early-stop", self._config.early_stop)
        _check_positive("--stop-at", self._config.stop_at)
        _check_positive("--max-minutes", self._config.max_minutes)
        masked_values = Masker(json_config).mask_settings(json_config)
        self._masked_config = self._config.from_values(masked_values)
        try:
            self.reporter = self._build_reporter(json_config)
        except (ImportError, TypeError) as error:
            raise UsageError(str(error)) from error
        self.session = RunSession(
            self.reporter, owns_process=context.command is not None, after_finish=self._on_finish
        )
        self.resume_point: ResumePoint | None = None
        self._live_page: LivePage | None = None
        self._steps: ProtectedSteps | None = None  # Set when training is about to begin.

    def _build_reporter(self, json_config: dict[str, Any]) -> Reporter:
        config = self._config
        default_monitor = self._job.objective
        default_mode = None if config.monitor else default_monitor.mode
        targets_from_environment = os.environ.get(notifications.TARGETS_VARIABLE, "").split()
        system_options = {"system_interval": None} if config.no_system_metrics else {}
        return build_reporter(
            config.report_to,
            self._job.callbacks,
            project_name=config.project_name,
            name=config.run_name,
            log_dir=self._adapter_path,
            config=json_config,
            wrapped_callback=self._context.callback,
            monitor=config.monitor or default_monitor.key,
            mode=config.mode or default_mode,
            tags=config.tag,
            group=config.group,
            job_type=config.job_type,
            entity=config.entity,
            notes=config.notes,
            notify=[*(config.notify or ()), *targets_from_environment],
            **system_options,
        )

    def run(self) -> StoredRun:
        """Run the job, record how it ended, and return the stored run.

        Exceptions propagate as they do from a `RunSession`.
        """
        _reset_peak_memory()
        with contextlib.ExitStack() as stack:
            self.resume_point = decide_on_rank_zero(
                lambda: self._lock_folder_and_find_resume_point(stack), self.session.group
            )
            if not self._config.allow_sleep:
                stack.enter_context(keep_awake())
            with self.session:
                point = self.resume_point
                # A run that is being resumed stays untouched until the model has loaded.
                if point is None:
                    with _explain_write_errors(self._adapter_path):
                        self.reporter.start()
                    self._start_run()
                elif get_rank() == 0:
                    print_line(f"Resuming run {point.run} from step {point.step:,}")
                self._job.load(self)
        assert self.reporter.path is not None
        return StoredRun(self.reporter.path)

    def _lock_folder_and_find_resume_point(self, stack: contextlib.ExitStack) -> ResumePoint | None:
        """Lock the adapter folder until `stack` closes, and return where to resume, if at all."""
        folder = self._adapter_path
        chosen_run = self._context.chosen_run
        if chosen_run and chosen_run.path.resolve().parent.parent != folder.resolve():
            raise UsageError(
                "a run can resume only in its own adapter folder. To resume elsewhere, copy the "
                "whole folder"
            )
        with _explain_write_errors(folder):
            stack.enter_context(lock_adapter_folder(folder))
        if not (self._config.resume or chosen_run):
            make_room_to_start(folder)
            warn_about_interrupted_run(folder)
            return None
        point = find_resume_point(
            self._job.weights,
            chosen_run,
            self._masked_config,
            can_revalidate=self._job.can_revalidate,
        )
        if point is not None and not self._config.monitor:
            self._restore_default_monitor(StoredRun(folder / RUNS_DIR / point.run))
        return point

    def _restore_default_monitor(self, run: StoredRun) -> None:
        """Keep monitoring the default metric that selected a resumed run's best weights so far."""
        if not run.training_config.monitor and run.objective:
            link = self.reporter.chain_link
            link.settings = replace(link.settings, objective=run.objective)

    def protect(self, training: PreparedTraining) -> None:
        """Run the training with best weights, checkpoints and clean stops.

        Raises:
            UsageError: The checkpoint to resume is of another model. The run is left untouched.
        """
        config = self._config
        base = training.base or identify_base(config.model)
        if self.resume_point is not None:
            checkpoint = self.resume_point.folder
            decide_on_rank_zero(
                lambda: check_base_model(checkpoint, base) if checkpoint else None,
                self.session.group,
            )
        protection = Protection(
            model=training.model,
            optimizer=training.optimizer,
            reporter=self.reporter,
            session=self.session,
            policy=_build_policy(training, config),
            point=self.resume_point,
            loop_state=lambda: {"loop": training.state_dict()},
        )
        with contextlib.closing(protection):
            run = self._start_run()
            run.journal.amend_header(base=base)
            if config.resume_adapter_file and self.resume_point is None and run.info.rank == 0:
                keep_starting_weights(run.info.path, Path(config.resume_adapter_file))
            self._steps = ProtectedSteps(
                training=training,
                config=config,
                protection=protection,
                session=self.session,
                folder=self._open_adapter_folder(run),
                eval_callback=create_eval_callback(training, config, run),
            )
            training.train(self._steps)

    def _open_adapter_folder(self, run: LiveRun) -> AdapterFolder | None:
        """Return the writer of the run's saves on rank 0, and None on the other ranks."""
        if run.info.rank != 0:
            return None
        resumed_as: ResumeKind = None
        if self.resume_point is not None:
            resumed_as = "chosen" if self._context.chosen_run else "owner"
        return AdapterFolder(
            weights_file=self._job.weights,
            run_folder=run.info.path,
            run_id=run.info.id,
            resumed_as=resumed_as,
        )

    def discard_progress(self) -> None:
        """Roll the run back to step 0, and delete its best weights."""
        run = self.reporter.chain_link.ensure_started()
        if run.last_step >= 0:
            run.resume_at(0)
        if self._steps is not None:
            self._steps.protection.delete_best_weights()
            if self._steps.folder is not None:
                self._steps.folder.sync_best()

    def _start_run(self) -> LiveRun:
        """Start the run and its live HTML report if needed, and record the launcher's name."""
        run = self.reporter.chain_link.ensure_started()
        run.journal.amend_header(launcher=self._launcher)
        if run.info.rank == 0 and self._live_page is None:
            self._live_page = LivePage(run.info.path, self._context.write_page)
            print_line(escape_unprintable(f"Live page: {self._live_page.path}"))
        return run

    def fall_back(self, problem: str, remedy: str = "") -> FallbackCallback:
        """Warn that the trainer has to run unprotected, and return a callback that only reports.

        Args:
            remedy: A sentence on how to solve the problem, which ends the message.

        Raises:
            UsageError: A setting asks for protection, such as `--resume` or `--early-stop`.
        """
        config = self._config
        ending = f". {remedy}" if remedy else ""
        if self.resume_point:
            requested = ["resume"]
        else:
            names = config.names_with_role(Role.PROTECTION)
            requested = [name for name in names if getattr(config, name)]
        if requested:
            raise UsageError(f"{problem}, so {to_flag(requested[0])} is unavailable{ending}")
        if get_rank() == 0:
            warn(
                f"{problem}. Metrics are still logged, but best weights, atomic saves, clean "
                f"stops, --resume and samples are unavailable{ending}"
            )
        if not config.monitor:  # On its own, the trainer measures no other validation metric.
            run = self.reporter.chain_link.ensure_started()
            run.journal.amend_header(objective=VALIDATION_LOSS)
        return FallbackCallback(self.reporter)

    def _on_finish(self, status: Status) -> None:
        """Close the live report, and print the run's summary and how to resume it."""
        run_folder = self.reporter.path
        failed_before_training = status == "failed" and self._steps is None
        if self._live_page is not None:
            self._live_page.close(write_final=failed_before_training)  # Or else the summary does.
        if get_rank() != 0 or run_folder is None or failed_before_training:
            return
        try:
            self._context.show_run_summary(StoredRun(run_folder))
        except BrokenPipeError:  # Nobody is reading.
            return
        except Exception as error:  # The weights are saved, so this must not fail the command.
            warn(f"cannot summarize the run ({describe_error(error)})")
        steps = self._steps
        if steps and steps.is_resumable and steps.folder and list_checkpoints(run_folder):
            self._print_resume_command(run_folder, owns_folder=steps.folder.is_owner)

    def _print_resume_command(self, run_folder: Path, *, owns_folder: bool) -> None:
        if not owns_folder:
            message = f"The files directly in {self._adapter_path} are unchanged."
            print_line(escape_unprintable(message))
        command = self._context.command
        # Outside the agent, the same command would not get a trial's settings.
        is_repeatable = owns_folder and not (
            self._context.chosen_run or self._config.stop_at or read_sweep_trial()
        )
        if command is None or not is_repeatable:
            command = ["mlx_report", "resume", get_run_argument(StoredRun(run_folder))]
        elif not self._config.resume:
            command = [*command, "--resume"]
        masked_command = Masker({"notify": self._config.notify}).mask_command(command)
        print_line(escape_unprintable(f"Resume with: {shlex.join(masked_command)}"))


def _check_positive(flag: str, limit: float | None) -> None:
    """Raise UsageError if a limit is set and is not above 0, which includes NaN."""
    if limit is not None and not limit > 0:
        raise UsageError(f"{flag} must be greater than 0, not {limit}")


def _build_policy(training: PreparedTraining, config: TrainingConfig) -> ProtectionPolicy:
    """Collect the settings that decide when to save and when to stop."""
    adapter_config = to_json_config(training.adapter_config)
    return ProtectionPolicy(
        save_every=abs(training.save_every),
        early_stop=config.early_stop,
        max_minutes=config.max_minutes,
        keep_best=not config.no_keep_best,
        keeps_checkpoints=not config.no_checkpoints,
        steps_per_update=training.steps_per_update,
        frozen_weights_can_change=False,
        validates_saved_weights=training.validates_saved_weights,
        adapter_config=Masker(adapter_config).mask_settings(adapter_config),
    )


@contextlib.contextmanager
def _explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn an OSError into a UsageError that names the path that could not be written."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename or folder}: {error.strerror}") from error


def _reset_peak_memory() -> None:
    """Reset MLX's process-wide peak, after freeing any model that an earlier fine-tune left."""
    gc.collect()
    mx.reset_peak_memory()


def _add_data_fingerprint(config: TrainingConfig) -> TrainingConfig:
    """Return the config with the hashes of its data files, if they are local."""
    if config.hf_dataset:
        return config
    hashes = compute_data_fingerprint(config.data)
    if not hashes:
        return config
    values = config.values | {"data_fingerprint": hashes}
    return replace(config, data_fingerprint=hashes, values=values)
