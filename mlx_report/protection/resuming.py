"""Choosing the checkpoint that a resume goes on from."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.config import flat_config
from ..core.messages import UsageError, tell
from ..core.ranks import Group, broadcast, get_rank
from ..store.checkpoints import checkpoints_of, newest_whole, read_manifest
from ..store.layout import read_header
from ..store.run import Run
from ..store.search import runs_in
from ..writing.opening import ReporterSettings

# Settings that a longer or resumed run of the same training would change.
_ONLY_HOW_LONG = re.compile(r"(^|\.)((num|n|max|total)_)?(steps|iters|iterations|epochs|resume)$")


@dataclass(frozen=True)
class ResumePoint:
    """A checkpoint. `run` is the name of its run's folder."""

    run: str
    step: int
    folder: Path | None  # known to rank 0 alone


def agreed(decide: Callable[[], ResumePoint | None], job: Group | None) -> ResumePoint | None:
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


def latest_point(run: Run, world_size: int, advice: Callable[[], str]) -> ResumePoint:
    """A run's newest whole checkpoint. `advice` gives the advice if there is none.

    Raises:
        UsageError: The run is live, had other ranks, or has no whole checkpoint.
    """
    if run.status == "running":
        raise UsageError(f"cannot resume {run.path}: it is still running")
    if run.world_size != world_size:
        raise UsageError(f"cannot resume with changed ranks ({run.world_size} -> {world_size})")
    checkpoints, folder = checkpoints_of(run.path), newest_whole(run.path)
    if folder is None:
        problem = "every checkpoint is damaged" if checkpoints else "it has no checkpoint"
        raise UsageError(f"cannot resume {run.path}: {problem}. {advice()}")
    if folder != checkpoints[-1]:
        tell(f"{checkpoints[-1]} is damaged, so the checkpoint before it is used")
    return ResumePoint(run.path.name, read_manifest(folder)["step"], folder)


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each setting that differs, in words, by its dotted name. One that was unset is no change."""
    before, now = flat_config(before), flat_config(now)
    return {
        name: f"{name} ({before.get(name)} -> {now.get(name)})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }


def own_loop_point(
    settings: ReporterSettings, wanted: bool | str, config: dict[str, Any], world_size: int
) -> ResumePoint | None:
    """The checkpoint of the run with the id `wanted` or, given True, of this reporter's last."""
    runs = runs_in(settings.folder)
    if isinstance(wanted, str):
        run = next((run for run in runs if wanted in (run.id, run.path.name)), None)
        if run is None:
            raise UsageError(f"cannot resume: {settings.log_dir} has no run {wanted!r}")
    elif (run := _same_training(runs, settings, config)) is None:
        return None
    point = latest_point(run, world_size, lambda: "resume=False starts a new run")
    changes = ", ".join(_changes(run, config).values())
    with_changes = f", with changed {changes}" if changes else ""
    tell(f"resuming run {point.run} from step {point.step:,}{with_changes}")
    return point


def _same_training(
    runs: list[Run], settings: ReporterSettings, config: dict[str, Any]
) -> Run | None:
    """A run with this config, or one that was cut short. So a sweep can share a folder."""
    runs = [run for run in runs if checkpoints_of(run.path)]
    # A default name is the folder's, which changes when the folder is copied.
    named = [run for run in runs if settings.run_name in (run.name, read_header(run.path).name)]
    runs = named or ([] if settings.name else runs)
    if not runs:
        tell(f"nothing to resume in {settings.log_dir}; starting afresh")
        return None
    alike = [run for run in runs if all(map(_ONLY_HOW_LONG.search, _changes(run, config)))]
    if alike or runs[0].status not in ("finished", "stopped"):
        return min(alike or runs[:1], key=lambda run: bool(_changes(run, config)))
    changes = ", ".join(_changes(runs[0], config).values())
    tell(f"starting afresh, with changed {changes}. resume={runs[0].id!r} continues the last run")
    return None


def _changes(run: Run, config: dict[str, Any]) -> dict[str, str]:
    return changed_settings({k: v for k, v in run.config.items() if k in config}, config)
