"""Choosing the run and the checkpoint to resume from."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_report.callbacks.run_setup import ReporterSettings, build_masked_config
from mlx_report.runs.checkpoints import (
    Trial,
    find_latest_intact_checkpoint,
    list_checkpoints,
    read_manifest,
    read_trial,
)
from mlx_report.runs.layout import read_header
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.ranks import Group, broadcast, get_rank

# The settings that give a run's length.
# Top-level ones only: `warmup.steps` and `sampler.steps` are hyperparameters.
_LENGTH_SETTING = re.compile(r"((num|n|max|total)_)?(steps|iters|iterations|epochs)")
# The other settings that may differ when a trainer continues a run.
_TRAINER_RESUME_SETTING = re.compile(r"resume(_from_checkpoint)?|num_train_epochs")


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint to resume from.

    Attributes:
        run: The name of the run's folder.
        step: The checkpoint's step.
        folder: The checkpoint's folder. Only rank 0 has it.
    """

    run: str
    step: int
    folder: Path | None


@dataclass(frozen=True, kw_only=True)
class TrainerCheckpoint:
    """A checkpoint that another library's trainer has saved, and now resumes from.

    Attributes:
        step: The number of steps done.
        last_loss: The key, step and value of the last loss that was logged before it, if any.
    """

    step: int
    last_loss: tuple[str, int, float] | None

    def was_saved_by(self, run: StoredRun) -> bool:
        """Return whether a run has exactly the checkpoint's last loss."""
        if self.last_loss is None:
            return False
        key, step, loss = self.last_loss
        curve = run.curve(key)
        return loss in curve.values[curve.steps == step].tolist()


def decide_on_rank_zero(
    decide: Callable[[], ResumePoint | None], group: Group | None
) -> ResumePoint | None:
    """Call `decide` on rank 0, whose disk has the checkpoints, and share the result.

    Every rank must call this. All return the same run and step, or raise the same `UsageError`.
    """
    if group is None:
        return decide()
    point = None
    error_message = None
    if get_rank(group) == 0:
        try:
            point = decide()
        except UsageError as error:
            error_message = str(error)
    run_and_step = None if point is None else [point.run, point.step]
    message = json.dumps([error_message, run_and_step]).encode()
    error_message, run_and_step = json.loads(broadcast(message, group))
    if error_message:
        raise UsageError(error_message)
    if point is not None or run_and_step is None:
        return point
    run, step = run_and_step
    return ResumePoint(run=run, step=step, folder=None)


def get_latest_resume_point(
    run: StoredRun, world_size: int, advice: Callable[[], str]
) -> ResumePoint:
    """Return a run's newest undamaged checkpoint.

    Args:
        run: The run to resume.
        world_size: The number of ranks now.
        advice: Returns the advice for the error message, if there is no such checkpoint.

    Raises:
        UsageError: The run is still running, had another number of ranks, or has no undamaged
            checkpoint.
    """
    if run.status == "running":
        raise UsageError(f"cannot resume {run.path}: it is still running")
    if run.world_size != world_size:
        raise UsageError(
            f"cannot resume with a different number of ranks ({run.world_size} -> {world_size})"
        )
    checkpoints = list_checkpoints(run.path)
    folder = find_latest_intact_checkpoint(run.path)
    if folder is None:
        problem = "every checkpoint is damaged" if checkpoints else "it has no checkpoint"
        raise UsageError(f"cannot resume {run.path}: {problem}. {advice()}")
    if folder != checkpoints[-1]:
        warn(f"{checkpoints[-1]} is damaged; using the previous checkpoint")
    return ResumePoint(run=run.path.name, step=read_manifest(folder)["step"], folder=folder)


def describe_config_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Return a text such as "lr (1 -> 2)" for each setting that differs, by its dotted name.

    A missing setting is the same as one that is None.
    """
    before = flatten_config(before)
    now = flatten_config(now)
    return {
        name: f"{name} ({before.get(name)} -> {now.get(name)})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }


def find_protector_resume_point(
    settings: ReporterSettings,
    trial: Trial,
    *,
    resume: bool | str,
    world_size: int,
    has_schedule: bool,
) -> ResumePoint | None:
    """Find the checkpoint that a `Protector` resumes from, or None to start a new run.

    Args:
        settings: The reporter's settings, which say where the runs are.
        trial: The name and config of the training that is starting.
        resume: A run's id, or True for the latest run that matches `trial`.
        world_size: The number of ranks now.
        has_schedule: The optimizer follows a schedule, whose shape may depend on the run's length.

    Raises:
        UsageError: No run has that id, or the run cannot be resumed.
    """
    runs = list_runs_in_log_dir(settings.folder)
    if isinstance(resume, str):
        run = next((run for run in runs if resume in (run.id, run.path.name)), None)
        if run is None:
            raise UsageError(f"cannot resume: {settings.log_dir} has no run {resume!r}")
    else:
        run = _find_matching_run(runs, settings, trial, has_schedule=has_schedule)
        if run is None:
            return None
    point = get_latest_resume_point(run, world_size, lambda: "Pass resume=False to start a new run")
    message = f"resuming run {point.run} from step {point.step:,}"
    changes = _describe_trial_changes(_read_stored_trial(run), trial)
    if changes:
        message += f", with changed {', '.join(changes.values())}"
    warn(message)
    return point


def find_trainer_resume_point(
    chain: Sequence[ReporterSettings], checkpoint: TrainerCheckpoint, world_size: int
) -> ResumePoint | None:
    """Find the run that saved a trainer's own checkpoint, or None to start a new run.

    The checkpoint has no id of ours, so its run is known by the last loss that both have. A run
    with other settings is not continued, since that would roll back another experiment.
    """
    settings = chain[0]
    config = build_masked_config(chain)
    problem = f"no run in {settings.log_dir} has the checkpoint's losses"
    for run in list_runs_in_log_dir(settings.folder):
        if run.status == "running" or not checkpoint.was_saved_by(run):
            continue
        before = run.config | {"ranks": run.world_size}
        now = config | {"ranks": world_size}
        if settings.name is not None:
            before["name"] = read_header(run.path).name
            now["name"] = settings.run_name
        changes = [
            change
            for name, change in describe_config_changes(before, now).items()
            if not (_LENGTH_SETTING.fullmatch(name) or _TRAINER_RESUME_SETTING.fullmatch(name))
        ]
        if not changes:
            warn(f"resuming run {run.path.name} from step {checkpoint.step:,}")
            return ResumePoint(run=run.path.name, step=checkpoint.step, folder=None)
        problem = f"run {run.path.name} differs in {', '.join(changes)}"
    warn(f"starting a new run at step {checkpoint.step:,}, since {problem}")
    return None


def _find_matching_run(
    runs: list[StoredRun], settings: ReporterSettings, trial: Trial, *, has_schedule: bool
) -> StoredRun | None:
    """Find the latest run with the trial's name and config.

    If there is none and the learning rate is constant, find one that differs only in being shorter.
    """
    candidates = _list_resumable_runs(runs, trial.name)
    if not candidates:
        warn(f"nothing to resume in {settings.log_dir}; starting a new run")
        return None
    for run, stored in candidates:
        if not _describe_trial_changes(stored, trial):
            return run
    shorter = [
        (run, stored)
        for run, stored in candidates
        if run.status != "running" and _only_trains_longer(stored, trial)
    ]
    for run, stored in shorter:
        # A loop that sets its own learning rate may compute it from the length, as a schedule does.
        if not has_schedule and stored.learning_rates in (None, trial.learning_rates):
            return run
    if shorter:
        run, _ = shorter[0]
        warn(
            "starting a new run, because the learning rate may depend on the run's length. To "
            f"continue the shorter run instead, pass resume={run.id!r}"
        )
        return None
    latest, stored = candidates[0]
    changes = ", ".join(_describe_trial_changes(stored, trial).values())
    message = (
        f"starting a new run, because no run has this config. The latest run differs in {changes}"
    )
    if latest.status != "running":
        message += f". To continue that one, pass resume={latest.id!r}"
    warn(message)
    return None


def _list_resumable_runs(runs: list[StoredRun], name: str | None) -> list[tuple[StoredRun, Trial]]:
    """Return the runs that have this name and a checkpoint, each with its stored trial."""
    resumable = []
    for run in runs:
        if list_checkpoints(run.path):
            stored = _read_stored_trial(run)
            if _has_name(run, stored, name):
                resumable.append((run, stored))
    return resumable


def _read_stored_trial(run: StoredRun) -> Trial:
    """Return the name and config in a run's newest checkpoint, or else the run's own config."""
    for folder in reversed(list_checkpoints(run.path)):
        trial = read_trial(folder)
        if trial is not None:
            return trial
    return Trial(name=None, config=run.config)


def _has_name(run: StoredRun, stored: Trial, name: str | None) -> bool:
    """Return whether a run has this name or, given None, has the default name."""
    if name is None:  # The default name is the folder's, which changes when the folder is moved.
        return stored.name is None or stored.name == run.adapter_folder.name
    return name in (run.name, read_header(run.path).name)


def _describe_trial_changes(stored: Trial, trial: Trial) -> dict[str, str]:
    changes = describe_config_changes(stored.config, trial.config)
    changes.pop("resume", None)  # The program's own flag, which `config=args` includes.
    return changes


def _only_trains_longer(stored: Trial, trial: Trial) -> bool:
    """Return whether the only change is a larger number of training steps or epochs."""
    for name in _describe_trial_changes(stored, trial):
        before = stored.config.get(name)
        now = trial.config.get(name)
        if not (
            _LENGTH_SETTING.fullmatch(name) and isinstance(before, int) and isinstance(now, int)
        ):
            return False
        # `num_steps` may also count something else, such as a diffusion model's timesteps.
        is_length = name.endswith("epochs") or stored.total in (None, before)
        if not is_length or now < before:
            return False
    return True
