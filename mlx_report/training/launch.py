"""What every launcher does around its trainer: one run, in one adapter folder, to its end.

Reporting for a trainer that has to run on its own.
"""

import contextlib
import gc
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.callbacks.delivery import notifications
from mlx_report.callbacks.delivery.live_page import LivePage, PageWriter
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.protection.divergence import DivergenceDetector
from mlx_report.callbacks.protection.protection import Protection, ProtectionPolicy
from mlx_report.callbacks.protection.resuming import ResumePoint, decide_on_rank_zero
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.registry import build_reporter
from mlx_report.data.trained_rows import compute_data_fingerprint
from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.trainer_protocol import PreparedTraining, TrainingJob
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.layout import RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import keep_starting_weights
from mlx_report.training.adapter_folder import (
    AdapterFolder,
    Resumed,
    lock_adapter_folder,
    make_room_to_start,
)
from mlx_report.training.eval_callback import eval_callback_for
from mlx_report.training.resume import check_base, mention_a_run_cut_short, resume_point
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


class PlainReports(TrainingCallback):
    """Passes reports on, and ends a loss that stays NaN."""

    def __init__(self, reporter: TrainingCallback) -> None:
        self._reporter, self._losses = reporter, DivergenceDetector(None)
        self.count = 0

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self.count += 1
        self._reporter.on_train_loss_report(train_info)
        self._losses.record_loss(train_info["iteration"], float(train_info.get("train_loss", 0)))
        self._losses.stop_if_diverged(train_info["iteration"])

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._reporter.on_val_loss_report(val_info)


@dataclass(frozen=True)
class LaunchContext:
    """Who asked for a job.

    Args:
        show_ending: Presents the run, on rank 0, once it has ended.
        write_page: Writes its page, while it runs.
        command: The command line, if it was one. Only then may a second Ctrl-C end the process.
        callback: Gets each report after the journal does.
        chosen_run: The run to resume, in place of the one that owns the adapter folder.
    """

    show_ending: Callable[[StoredRun], None]
    write_page: PageWriter
    command: list[str] | None = None
    callback: TrainingCallback | None = None
    chosen_run: StoredRun | None = None


class Launch:
    """A job's run. It is the `Host` of its trainer.

    Args:
        launcher: Its name as a command.
    """

    def __init__(self, launcher: str, job: "TrainingJob[Launch]", caller: LaunchContext) -> None:
        self._launcher, self._job, self.caller = launcher, job, caller
        self.training_config = training_config = _with_data_fingerprint(job.training_config)
        config = to_json_config(training_config.values)
        for flag, limit in {
            "--early-stop": training_config.early_stop,
            "--max-minutes": training_config.max_minutes,
        }.items():
            if limit is not None and not limit > 0:
                raise UsageError(f"{flag} must be above 0, not {limit}")
        self._masked_recipe = training_config.from_values(Masker(config).mask_settings(config))
        try:
            self.reporter = build_reporter(
                training_config.report_to,
                job.callbacks,
                project_name=training_config.project_name,
                name=training_config.run_name,
                log_dir=job.weights.parent,
                config=config,
                wrapped_callback=caller.callback,
                monitor=training_config.monitor or job.objective.key,
                mode=training_config.mode
                or (None if training_config.monitor else job.objective.mode),
                tags=training_config.tag,
                notify=[
                    *(training_config.notify or ()),
                    *os.environ.get(notifications.TARGETS_VARIABLE, "").split(),
                ],
                **({"system_interval": None} if training_config.no_system_metrics else {}),
            )
        except (ImportError, TypeError) as error:
            raise UsageError(str(error)) from error
        self.session = RunSession(
            self.reporter, owns_process=caller.command is not None, after_finish=self._close
        )
        self.point: ResumePoint | None = None
        self._page: LivePage | None = None
        self._steps: ProtectedSteps | None = None  # once training is about to begin

    def run(self) -> StoredRun:
        """Do the job inside the run, and record how it ended. Raises as a `RunSession` does."""
        _count_peak_memory_anew()
        with contextlib.ExitStack() as stack:
            self.point = decide_on_rank_zero(lambda: self._claim_folder(stack), self.session.group)
            if not self.training_config.allow_sleep:
                stack.enter_context(keep_awake())
            with self.session:
                # A run that is being resumed stays untouched until the model has loaded.
                if self.point is None:
                    with _naming_the_path(self._job.weights.parent):
                        self.reporter.start()
                    self._sign()
                elif get_rank() == 0:
                    print_line(f"Resuming run {self.point.run} from step {self.point.step:,}")
                self._job.load(self)
        assert self.reporter.path is not None
        return StoredRun(self.reporter.path)

    def _claim_folder(self, stack: contextlib.ExitStack) -> ResumePoint | None:
        job, chosen = self._job, self.caller.chosen_run
        if chosen and chosen.path.resolve().parent.parent != job.weights.parent.resolve():
            raise UsageError("a run resumes in its own adapter folder; copy that to use another")
        with _naming_the_path(job.weights.parent):
            stack.enter_context(lock_adapter_folder(job.weights.parent))
        if not (self.training_config.resume or chosen):
            make_room_to_start(job.weights.parent)
            mention_a_run_cut_short(job.weights.parent)
            return None
        point = resume_point(
            job.weights, chosen, self._masked_recipe, can_revalidate=job.can_revalidate
        )
        if point is not None and not self.training_config.monitor:
            self._keep_the_objective_of(StoredRun(job.weights.parent / RUNS_DIR / point.run))
        return point

    def _keep_the_objective_of(self, run: StoredRun) -> None:
        """A run goes on by the default that it began with, and that chose its best weights."""
        if not run.recipe.monitor and run.objective:
            link = self.reporter.chain_link
            link.settings = replace(link.settings, objective=run.objective)

    def protect(self, training: PreparedTraining) -> None:
        """Raises UsageError, with the run untouched, if its checkpoint is of another model."""
        base, training_config = (
            training.base or identify_base(self.training_config.model),
            self.training_config,
        )
        if self.point is not None:
            checkpoint = self.point.folder
            decide_on_rank_zero(
                lambda: check_base(checkpoint, base) if checkpoint else None, self.session.group
            )
        config = to_json_config(training.adapter_config)
        policy = ProtectionPolicy(
            save_every=abs(training.save_every),
            early_stop=training_config.early_stop,
            max_minutes=training_config.max_minutes,
            keep_best=not training_config.no_keep_best,
            keeps_checkpoints=not training_config.no_checkpoints,
            steps_per_update=training.steps_per_update,
            frozen_weights_can_change=False,
            scores_its_checkpoints=training.scores_its_checkpoints,
            adapter_config=Masker(config).mask_settings(config),
        )
        protection = Protection(
            training.model,
            training.optimizer,
            self.reporter,
            self.session,
            policy,
            self.point,
            lambda: {"loop": training.state_dict()},
        )
        with contextlib.closing(protection):
            run = self._sign()
            run.journal.amend_header(base=base)
            if training_config.resume_adapter_file and self.point is None and run.info.rank == 0:
                keep_starting_weights(run.info.path, Path(training_config.resume_adapter_file))
            self._steps = ProtectedSteps(
                training,
                training_config,
                protection,
                self.session,
                self._folder(run),
                eval_callback_for(training, training_config, run),
            )
            training.train(self._steps)

    def _folder(self, run: LiveRun) -> AdapterFolder | None:
        if run.info.rank != 0:
            return None
        how: Resumed = None
        if self.point is not None:
            how = "chosen" if self.caller.chosen_run else "owner"
        return AdapterFolder(self._job.weights, run.info.path, run.info.id, how)

    def start_over(self) -> None:
        """Take back all that the run has reported and kept."""
        run = self.reporter.chain_link.ensure_started()
        if run.last_step >= 0:
            run.resume_at(0)
        if self._steps is not None:
            self._steps.protection.delete_best_weights()
            if self._steps.folder is not None:
                self._steps.folder.show_best()

    def _sign(self) -> LiveRun:
        run = self.reporter.chain_link.ensure_started()
        run.journal.amend_header(launcher=self._launcher)
        if run.info.rank == 0 and self._page is None:
            self._page = LivePage(run.info.path, self.caller.write_page)
        return run

    def fall_back(self, problem: str) -> PlainReports:
        """Say that only plain reporting is possible. Raises UsageError if more was asked for."""
        asked = [
            name
            for name in self.training_config.names_with_role(Role.PROTECTION)
            if getattr(self.training_config, name)
        ]
        asked = ["resume"] if self.point else asked
        if asked:
            raise UsageError(f"{problem}, so {to_flag(asked[0])} is unavailable")
        if get_rank() == 0:
            warn(
                f"{problem}. Reports still go out; best weights, atomic saves, clean stops, "
                "--resume and samples are unavailable"
            )
        if not self.training_config.monitor:  # The trainer alone measures no other.
            self.reporter.chain_link.ensure_started().journal.amend_header(
                objective=VALIDATION_LOSS
            )
        return PlainReports(self.reporter)

    def _close(self, status: Status) -> None:
        path = self.reporter.path
        if self._page is not None:
            self._page.close()
        if get_rank() != 0 or path is None or (status == "failed" and self._steps is None):
            return
        try:
            self.caller.show_ending(StoredRun(path))
        except BrokenPipeError:  # Nobody is reading.
            return
        except Exception as error:  # The weights are saved, and no view is worth a failed exit.
            warn(f"cannot summarise the run ({describe_error(error)})")
        steps = self._steps
        if steps and steps.can_go_further and steps.folder and list_checkpoints(path):
            self._say_how_to_resume(path, owns_folder=steps.folder.is_ours)

    def _say_how_to_resume(self, run: Path, *, owns_folder: bool) -> None:
        command = self.caller.command
        if not owns_folder:
            print_line(
                escape_unprintable(
                    f"The files at the top of {self._job.weights.parent} are as they were."
                )
            )
        if command is None or not owns_folder or self.caller.chosen_run is not None:
            command = [
                "mlx_report",
                "resume",
                str(self._job.weights.parent / run.parent.name / run.name),
            ]
        elif not self.training_config.resume:
            command = [*command, "--resume"]
        masked = Masker({"notify": self.training_config.notify}).mask_command(command)
        print_line(escape_unprintable(f"Resume with: {shlex.join(masked)}"))


@contextlib.contextmanager
def _naming_the_path(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename or folder}: {error.strerror}") from error


def _count_peak_memory_anew() -> None:
    """MLX's peak is the process's, in which an earlier fine-tune may have left its model too."""
    gc.collect()
    mx.reset_peak_memory()


def _with_data_fingerprint(training_config: TrainingConfig) -> TrainingConfig:
    hashes = {} if training_config.hf_dataset else compute_data_fingerprint(training_config.data)
    if not hashes:
        return training_config
    values = training_config.values | {"data_fingerprint": hashes}
    return replace(training_config, data_fingerprint=hashes, values=values)
