"""Deciding whether, and from where, a launcher's `--resume` continues."""

import shlex
from pathlib import Path

from mlx_report.analysis.findings.advice import (
    make_resume_action,
    suggest_restart_from_save,
    suggest_resume,
)
from mlx_report.callbacks.protection.resuming import (
    ResumePoint,
    describe_config_changes,
    get_latest_resume_point,
)
from mlx_report.runs.base_model import BaseFingerprint, find_base_differences
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.migrations import RETIRED_SETTINGS, was_saved_by_version_0_1
from mlx_report.runs.ownership import find_owner
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.ranks import get_world_size
from mlx_report.utils.training_config import Role, TrainingConfig

_MOST_NAMED = 5


def resume_point(
    weights: Path,
    chosen: StoredRun | None,
    training_config: TrainingConfig,
    *,
    can_revalidate: bool,
) -> ResumePoint | None:
    """The checkpoint of the chosen run, or of the one that owns the folder. None starts afresh.

    Args:
        weights: The weights file at the top of the adapter folder, which need not exist.
        rescores: The trainer can validate the best weights again.

    Raises:
        UsageError: Resuming is impossible, and starting afresh could cost weights.
    """
    runs = list_runs_in_log_dir(weights.parent)
    run = chosen or _owner(weights, runs, training_config)
    if run is None:
        warn(f"nothing to resume in {weights.parent}; starting afresh")
        return None
    point = get_latest_resume_point(
        run, get_world_size(), lambda: _advice_for(chosen) if chosen else _advice(weights)
    )
    changes = _changes(run, training_config)
    fixed = training_config.names_with_role(
        Role.FIXED if can_revalidate else Role.FIXED | Role.VALIDATION
    )
    if fatal := [text for name, text in changes.items() if name.partition(".")[0] in fixed]:
        raise _refusal(", ".join(fatal), point.folder)
    iters = training_config.known_steps
    if iters is not None and iters < point.step:
        raise UsageError(f"cannot resume: --iters {iters} is before step {point.step}")
    if chosen is None and (others := _resumable(runs, but=run)):
        warn(f"resuming the run that made the weights in {weights.parent}. {others}")
    if changes:
        warn(f"resuming with changed {', '.join(changes.values())}")
    if iters == point.step:
        warn(f"the run has done its {iters:,} steps; a higher --iters would train it further")
    return point


def check_base(checkpoint: Path, base: BaseFingerprint) -> None:
    """Raises UsageError if the checkpoint's run had another, whose losses would not compare."""
    if parts := find_base_differences(StoredRun(checkpoint.parent.parent).base, base):
        raise _refusal(f"{' and '.join(parts)} of the base model", checkpoint)


def _refusal(changed: str, checkpoint: Path | None) -> UsageError:
    return UsageError(
        f"cannot resume with changed {changed}. Restore that, or start a new run from these "
        f"weights with --resume-adapter-file {shlex.quote(f'{checkpoint}/{WEIGHTS_FILE}')}"
    )


def mention_a_run_cut_short(folder: Path) -> None:
    """Whoever repeats a command after a crash has often forgotten `--resume`."""
    if (runs := list_runs_in_log_dir(folder)) and (action := suggest_resume(runs[0])):
        warn(f"this starts a new run. To continue the one that was cut short: {action.command}")


def _owner(
    weights: Path, runs: list[StoredRun], training_config: TrainingConfig
) -> StoredRun | None:
    """The run that made the weights or, if there are none yet, the latest with a checkpoint."""
    claim = find_owner(weights)
    if not weights.exists() or (claim is None and was_saved_by_version_0_1(weights.parent)):
        # A later version's run would have recorded its claim.
        likeliest = sorted(runs, key=lambda run: weights.exists() and not run.is_of_version_0_1)
        run = next((run for run in likeliest if list_checkpoints(run.path)), None)
        if run is not None or not weights.exists():
            return run
    owners = [run for run in runs if claim and run.id == claim.run]
    if claim is None or not owners:
        raise UsageError(
            f"cannot resume: no run in this folder saved {weights} as it is now, and starting "
            f"afresh would overwrite it. It is another program's, or damaged. {_advice(weights)}. "
            f"{_resumable(runs)}".strip()
        )
    run = next((run for run in owners if run.path.name == run.id), owners[0])
    # It died between its first save and its first checkpoint. Starting over makes that save again.
    cut_short = run.status == "crashed" and claim.step <= abs(training_config.steps_between_saves)
    if cut_short and not list_checkpoints(run.path) and not _changes(run, training_config):
        return None
    return run


def _advice_for(chosen: StoredRun) -> str:
    """`mlx_report resume` cannot start a new run, so its advice is for the launcher."""
    return str(suggest_restart_from_save(chosen) or "Repeat the command that began it")


def _advice(weights: Path) -> str:
    if not weights.exists():
        return "Leave out --resume to start a new run"
    return (
        f"To train on from those weights, put --resume-adapter-file {shlex.quote(str(weights))} in "
        "place of --resume"
    )


def _resumable(runs: list[StoredRun], but: StoredRun | None = None) -> str:
    others = [r for r in runs if not (but and r.path == but.path) and list_checkpoints(r.path)]
    commands = [make_resume_action(run.path).command for run in others[:_MOST_NAMED]]
    more = f"; and {len(others) - _MOST_NAMED} more" if others[_MOST_NAMED:] else ""
    lead = "To continue another run here" if but else "To go on from a run's own checkpoint"
    return f"{lead}: {'; '.join(commands)}{more}" if others else ""


def _changes(run: StoredRun, training_config: TrainingConfig) -> dict[str, str]:
    ignored = {*training_config.names_with_role(Role.LABEL | Role.FIRST_START), *RETIRED_SETTINGS}
    if run.recipe.data_fingerprint and training_config.data_fingerprint:
        ignored.add("data")  # The files may move, as long as they hold the same.
    earlier_model = Path(run.environment.get("directory") or ".", run.recipe.model)
    # A local model may move too, where the run has its checksums.
    is_checked = not run.is_of_version_0_1 and Path(training_config.model).is_dir()
    if is_checked or earlier_model.resolve() == Path(training_config.model).resolve():
        ignored.add("model")
    changes = describe_config_changes(run.config, training_config.values)
    return {name: text for name, text in changes.items() if name not in ignored}
