"""What every launcher does around its trainer: one run, in one adapter folder, to its end."""

import contextlib
import gc
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..core.callback import TrainingCallback
from ..core.config import plain_config
from ..core.formatting import printable
from ..core.messages import UsageError, describe, notify, say
from ..core.objective import VALIDATION_LOSS, split_of
from ..core.ranks import get_rank
from ..core.recipe import Recipe
from ..core.settings import Role, flag_of
from ..core.status import Status
from ..delivery import notices
from ..protection.resuming import ResumePoint, agreed
from ..protection.supervisor import Supervisor
from ..store.base import Base
from ..store.checkpoints import checkpoints_of
from ..store.run import Run
from ..system.awake import staying_awake
from ..system.secrets import Masker
from ..writing.live_run import LiveRun
from ..writing.presets import reporter_for
from .adapter_folder import AdapterFolder, Resumed, in_sole_use, make_room_to_start
from .resume import check_base, mention_a_run_cut_short, resume_point


@dataclass(frozen=True)
class Caller:
    """Who asked for a job.

    Args:
        show_ending: Presents the run, on rank 0, once it has ended.
        command: The command line, if it was one. Only then may a second Ctrl-C end the process.
        callback: Gets each report after the journal does.
        chosen_run: The run to resume, in place of the one that owns the adapter folder.
    """

    show_ending: Callable[[Run], None]
    command: list[str] | None = None
    callback: TrainingCallback | None = None
    chosen_run: Run | None = None


@dataclass(frozen=True)
class Job:
    """What a launcher is about to train.

    Args:
        launcher: Its name as a command.
        weights: The file that the trainer saves, at the top of the adapter folder.
        rescores: Its best weights can be validated again, so a resume may change the validation.
        callbacks: The trainer's own table of what `--report-to` can name.
    """

    launcher: str
    recipe: Recipe
    weights: Path
    callbacks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    rescores: bool = False


class Launch:
    """A job's run. The trainer's loop finds here the reporter, the supervisor and the folder."""

    def __init__(self, job: Job, caller: Caller) -> None:
        self.job, self.recipe, self.caller = job, job.recipe, caller
        recipe, config = job.recipe, plain_config(job.recipe.values)
        for flag, limit in {
            "--early-stop": recipe.early_stop,
            "--max-minutes": recipe.max_minutes,
        }.items():
            if limit is not None and not limit > 0:
                raise UsageError(f"{flag} must be above 0, not {limit}")
        self._masked_recipe = recipe.of(Masker(config).settings(config))
        try:
            self.reporter = reporter_for(
                recipe.report_to,
                job.callbacks,
                project_name=recipe.project_name,
                name=recipe.run_name,
                log_dir=job.weights.parent,
                config=config,
                wrapped_callback=caller.callback,
                monitor=recipe.monitor or VALIDATION_LOSS.key,
                mode=recipe.mode,
                tags=recipe.tag,
                notify=[*(recipe.notify or ()), *os.environ.get(notices.VARIABLE, "").split()],
                **({"system_interval": None} if recipe.no_system_metrics else {}),
            )
        except (ImportError, TypeError) as error:
            raise UsageError(str(error)) from error
        self.supervisor = Supervisor(
            self.reporter, owns_process=caller.command is not None, after_finish=self._close
        )
        self.point: ResumePoint | None = None
        self.folder: AdapterFolder | None = None  # on rank 0, once training is about to begin
        self.can_go_further = False

    def run(self, train: Callable[[], None]) -> Run:
        """Call `train` inside the run, and record how it ended. Raises as a `Supervisor` does."""
        _count_peak_memory_anew()
        with contextlib.ExitStack() as stack:
            self.point = agreed(lambda: self._claim_folder(stack), self.supervisor.job)
            if not self.recipe.allow_sleep:
                stack.enter_context(staying_awake())
            with self.supervisor:
                # A run that is being resumed stays untouched until the model has loaded.
                if self.point is None:
                    with _naming_the_path(self.job.weights.parent):
                        self.reporter.start()
                    self._sign()
                elif get_rank() == 0:
                    say(f"Resuming run {self.point.run} from step {self.point.step:,}")
                train()
        assert self.reporter.path is not None
        return Run(self.reporter.path)

    def _claim_folder(self, stack: contextlib.ExitStack) -> ResumePoint | None:
        job, chosen = self.job, self.caller.chosen_run
        if chosen and chosen.path.resolve().parent.parent != job.weights.parent.resolve():
            raise UsageError("a run resumes in its own adapter folder; copy that to use another")
        with _naming_the_path(job.weights.parent):
            stack.enter_context(in_sole_use(job.weights.parent))
        if not (self.recipe.resume or chosen):
            make_room_to_start(job.weights.parent)
            mention_a_run_cut_short(job.weights.parent)
            return None
        return resume_point(job.weights, chosen, self._masked_recipe, rescores=job.rescores)

    def refuse_another_base(self, base: Base) -> None:
        """Raises UsageError, on every rank, if the run that is resumed had another."""

        def check() -> None:
            if self.point and self.point.folder:
                check_base(self.point.folder, base)

        if self.point is not None:
            agreed(check, self.supervisor.job)

    def begin_training(self, base: Base) -> None:
        """The run is open, and any checkpoint has been restored."""
        run = self._sign()
        run.journal.amend_header(base=base)
        if run.info.rank == 0:
            how: Resumed = "chosen" if self.caller.chosen_run else "owner" if self.point else None
            self.folder = AdapterFolder(self.job.weights, run.info.path, run.info.id, how)
            self.folder.show_best()

    def _sign(self) -> LiveRun:
        run = self.reporter.chain_link.started()
        run.journal.amend_header(launcher=self.job.launcher)
        return run

    def fall_back(self, problem: str) -> None:
        """Say that only plain reporting is possible. Raises UsageError if more was asked for."""
        asked = [name for name in self.recipe.names(Role.PROTECTS) if getattr(self.recipe, name)]
        asked = ["resume"] if self.point else asked
        if asked:
            raise UsageError(f"{problem}, so {flag_of(asked[0])} is unavailable")
        if get_rank() == 0:
            notify(
                f"{problem}. Reports still go out; best weights, atomic saves, clean stops, "
                "--resume and samples are unavailable"
            )

    def _close(self, status: Status) -> None:
        path = self.reporter.path
        if get_rank() != 0 or path is None or (status == "failed" and self.folder is None):
            return
        try:
            self.caller.show_ending(Run(path))
        except BrokenPipeError:  # Nobody is reading.
            return
        except Exception as error:  # The weights are saved, and no view is worth a failed exit.
            notify(f"cannot summarise the run ({describe(error)})")
        if self.can_go_further and checkpoints_of(path):
            self._say_how_to_resume(path)

    def _say_how_to_resume(self, run: Path) -> None:
        command, owns_folder = self.caller.command, self.folder and self.folder.is_ours
        if not owns_folder:
            say(printable(f"The files at the top of {self.job.weights.parent} are as they were."))
        if command is None or not owns_folder or self.caller.chosen_run is not None:
            command = [
                "mlx_report",
                "resume",
                str(self.job.weights.parent / run.parent.name / run.name),
            ]
        elif not self.recipe.resume:
            command = [*command, "--resume"]
        masked = Masker({"notify": self.recipe.notify}).command(command)
        say(printable(f"Resume with: {shlex.join(masked)}"))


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


def check_monitor(recipe: Recipe, keys: Sequence[str]) -> None:
    """Raises UsageError unless `--monitor` is among them. It would keep no best, all night."""
    if recipe.monitor and recipe.monitor not in keys:
        has_validation = any(split_of(key) == "validation" for key in keys)
        why = "" if has_validation else ", which has no validation"
        raise UsageError(
            f"--monitor {recipe.monitor} is not reported by this training{why}. Choose from "
            f"{', '.join(keys)}"
        )
