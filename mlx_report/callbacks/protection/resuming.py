"""Choosing the checkpoint that a resume goes on from."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_report.callbacks.opening import ReporterSettings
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

# Top-level settings only: `warmup.steps` and `sampler.steps` are hyperparameters.
_LENGTH = re.compile(r"((num|n|max|total)_)?(steps|iters|iterations|epochs)")


@dataclass(frozen=True)
class ResumePoint:
    """A checkpoint. `run` is the name of its run's folder."""

    run: str
    step: int
    folder: Path | None  # known to rank 0 alone


def decide_on_rank_zero(
    decide: Callable[[], ResumePoint | None], job: Group | None
) -> ResumePoint | None:
    """Rank 0 decides, since only its disk has the checkpoints. All ranks return or raise alike."""
    if job is None:
        return decide()
    point, refusal = None, None
    if get_rank(job) == 0:
        try:
            point = decide()
        except UsageError as error:
            refusal = str(error)
    shared = json.dumps([refusal, point and [point.run, point.step]]).encode()
    refusal, where = json.loads(broadcast(shared, job))
    if refusal:
        raise UsageError(refusal)
    return point or (where and ResumePoint(where[0], where[1], None))


def get_latest_resume_point(
    run: StoredRun, world_size: int, advice: Callable[[], str]
) -> ResumePoint:
    """A run's newest whole checkpoint. `advice` gives the advice if there is none.

    Raises:
        UsageError: The run is live, had other ranks, or has no whole checkpoint.
    """
    if run.status == "running":
        raise UsageError(f"cannot resume {run.path}: it is still running")
    if run.world_size != world_size:
        raise UsageError(f"cannot resume with changed ranks ({run.world_size} -> {world_size})")
    checkpoints, folder = list_checkpoints(run.path), find_latest_intact_checkpoint(run.path)
    if folder is None:
        problem = "every checkpoint is damaged" if checkpoints else "it has no checkpoint"
        raise UsageError(f"cannot resume {run.path}: {problem}. {advice()}")
    if folder != checkpoints[-1]:
        warn(f"{checkpoints[-1]} is damaged, so the checkpoint before it is used")
    return ResumePoint(run.path.name, read_manifest(folder)["step"], folder)


def describe_config_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each setting that differs, in words, by its dotted name. One that was unset is no change."""
    before, now = flatten_config(before), flatten_config(now)
    return {
        name: f"{name} ({before.get(name)} -> {now.get(name)})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }


def own_loop_point(
    settings: ReporterSettings,
    wanted: bool | str,
    trial: Trial,
    *,
    world_size: int,
    has_schedule: bool,
) -> ResumePoint | None:
    """Find the checkpoint of the run with the id `wanted` or, given True, of the same trial.

    Args:
        has_schedule: The optimizer follows a schedule, whose shape may depend on the run's length.

    Raises:
        UsageError: No run has that id, or the run cannot be resumed.
    """
    runs = list_runs_in_log_dir(settings.folder)
    if isinstance(wanted, str):
        run = next((run for run in runs if wanted in (run.id, run.path.name)), None)
        if run is None:
            raise UsageError(f"cannot resume: {settings.log_dir} has no run {wanted!r}")
    else:
        run = _find_run_of_trial(runs, settings, trial, has_schedule=has_schedule)
        if run is None:
            return None
    point = get_latest_resume_point(run, world_size, lambda: "resume=False starts a new run")
    message = f"resuming run {point.run} from step {point.step:,}"
    changes = _trial_changes(_stored_trial(run), trial)
    if changes:
        message += f", with changed {', '.join(changes.values())}"
    warn(message)
    return point


def _find_run_of_trial(
    runs: list[StoredRun], settings: ReporterSettings, trial: Trial, *, has_schedule: bool
) -> StoredRun | None:
    """Find the latest run with the trial's name and config, or else one that it only lengthens."""
    candidates = []
    for run in runs:
        if list_checkpoints(run.path):
            stored = _stored_trial(run)
            if _has_name(run, stored, trial.name):
                candidates.append((run, stored))
    if not candidates:
        warn(f"nothing to resume in {settings.log_dir}; starting a new run")
        return None
    for run, stored in candidates:
        if not _trial_changes(stored, trial):
            return run
    if not has_schedule:
        for run, stored in candidates:
            if run.status != "running" and _only_lengthens(stored, trial):
                return run
    latest, stored = candidates[0]
    changes = ", ".join(_trial_changes(stored, trial).values())
    message = f"starting a new run, since no run has this config. The latest differs in {changes}"
    if latest.status != "running":
        message += f". To continue that one, pass resume={latest.id!r}"
    warn(message)
    return None


def _stored_trial(run: StoredRun) -> Trial:
    for folder in reversed(list_checkpoints(run.path)):
        trial = read_trial(folder)
        if trial is not None:
            return trial
    return Trial(name=None, config=run.config)


def _has_name(run: StoredRun, stored: Trial, name: str | None) -> bool:
    if name is None:  # The default name is the folder's, which changes when the folder is moved.
        return stored.name is None or stored.name == run.adapter_folder.name
    return name in (run.name, read_header(run.path).name)


def _trial_changes(stored: Trial, trial: Trial) -> dict[str, str]:
    changes = describe_config_changes(stored.config, trial.config)
    changes.pop("resume", None)  # the program's own flag, as in `config=args`
    return changes


def _only_lengthens(stored: Trial, trial: Trial) -> bool:
    """Return whether the only change is a larger number of training steps or epochs."""
    for name in _trial_changes(stored, trial):
        before = stored.config.get(name)
        now = trial.config.get(name)
        if not (_LENGTH.fullmatch(name) and isinstance(before, int) and isinstance(now, int)):
            return False
        # `num_steps` may also count something else, such as a diffusion model's timesteps.
        is_length = name.endswith("epochs") or stored.total in (None, before)
        if not is_length or now < before:
            return False
    return True
