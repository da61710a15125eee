"""Decide whether a launcher's `--resume` can continue, and from which checkpoint."""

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

_MAX_LISTED_RUNS = 5


def find_resume_point(
    weights_file: Path,
    chosen_run: StoredRun | None,
    config: TrainingConfig,
    *,
    can_revalidate: bool,
) -> ResumePoint | None:
    """Return the latest checkpoint of the chosen run, or else of the run that owns the folder.

    Also check the settings against the run's: refuse a forbidden change, and warn about others.

    Args:
        weights_file: The weights file at the top of the adapter folder, which need not exist.
        can_revalidate: Whether the trainer can validate the best weights again. If it can, the
            validation settings may change.

    Returns:
        None if there is nothing to resume, and a new run should start.

    Raises:
        UsageError: A setting may not change, or there is no checkpoint and a new run could
            overwrite weights.
    """
    folder = weights_file.parent
    runs = list_runs_in_log_dir(folder)
    run = chosen_run or _find_run_to_resume(weights_file, runs, config)
    if run is None:
        warn(f"nothing to resume in {folder}; starting a new run")
        return None
    point = get_latest_resume_point(
        run, get_world_size(), lambda: _suggest_new_run(weights_file, chosen_run)
    )

    changes = _describe_relevant_changes(run, config)
    fixed_roles = Role.FIXED if can_revalidate else Role.FIXED | Role.VALIDATION
    fixed_names = config.names_with_role(fixed_roles)
    forbidden = [text for name, text in changes.items() if name.partition(".")[0] in fixed_names]
    if forbidden:
        raise _make_change_error(", ".join(forbidden), point.folder)
    iters = config.known_steps
    if iters is not None and iters < point.step:
        raise UsageError(f"cannot resume: --iters {iters} is before step {point.step}")

    if chosen_run is None:
        alternatives = _format_resume_commands(runs, exclude=run)
        if alternatives:
            warn(f"resuming the run that saved the weights in {folder}. {alternatives}")
    if changes:
        warn(f"resuming with changed {', '.join(changes.values())}")
    if iters == point.step:
        warn(f"the run has already completed its {iters:,} steps. Raise --iters to train further")
    return point


def check_base_model(checkpoint: Path, base: BaseFingerprint) -> None:
    """Raise UsageError if a checkpoint's run had another base model, whose losses differ."""
    differences = find_base_differences(StoredRun(checkpoint.parent.parent).base, base)
    if differences:
        raise _make_change_error(f"{' and '.join(differences)} of the base model", checkpoint)


def warn_about_interrupted_run(folder: Path) -> None:
    """Print how to resume the folder's latest run, if that run was interrupted.

    People who repeat a command after a crash often forget `--resume`.
    """
    runs = list_runs_in_log_dir(folder)
    if not runs:
        return
    action = suggest_resume(runs[0], str(runs[0].path))  # The folder is about to get another run.
    if action:
        warn(f"starting a new run. To resume the interrupted run instead: {action.command}")


def _make_change_error(changed: str, checkpoint: Path | None) -> UsageError:
    """Return the error for something that must not change when a run is resumed."""
    weights_file = shlex.quote(f"{checkpoint}/{WEIGHTS_FILE}")
    return UsageError(
        f"cannot resume with changed {changed}. Undo the change, or start a new run from these "
        f"weights with --resume-adapter-file {weights_file}"
    )


def _find_run_to_resume(
    weights_file: Path, runs: list[StoredRun], config: TrainingConfig
) -> StoredRun | None:
    """Return the run that saved the weights or, without weights, the latest with a checkpoint.

    Returns:
        None if starting a new run would lose nothing.

    Raises:
        UsageError: The weights exist, but none of the runs saved them.
    """
    claim = find_owner(weights_file)
    if not weights_file.exists():
        return _find_first_with_checkpoint(runs)
    if claim is None and was_saved_by_version_0_1(weights_file.parent):
        # A run of a later version would have recorded its claim, so try those of 0.1 first.
        old_runs_first = sorted(runs, key=lambda run: not run.is_of_version_0_1)
        run = _find_first_with_checkpoint(old_runs_first)
        if run is not None:
            return run

    owners = [run for run in runs if claim and run.id == claim.run]
    if claim is None or not owners:
        raise UsageError(
            f"cannot resume: {weights_file} does not match any run in this folder, and a new run "
            "would overwrite it. It is damaged, or was written by another program. "
            f"{_suggest_new_run(weights_file)}. {_format_resume_commands(runs)}".strip()
        )
    # Copies of a run share its id. Prefer the one whose folder is still named after it.
    owner = next((run for run in owners if run.path.name == run.id), owners[0])

    # If it crashed between its first save and its first checkpoint, a new run repeats that save.
    crashed_early = owner.status == "crashed" and claim.step <= abs(config.steps_between_saves)
    if (
        crashed_early
        and not list_checkpoints(owner.path)
        and not _describe_relevant_changes(owner, config)
    ):
        return None
    return owner


def _find_first_with_checkpoint(runs: list[StoredRun]) -> StoredRun | None:
    return next((run for run in runs if list_checkpoints(run.path)), None)


def _suggest_new_run(weights_file: Path, chosen_run: StoredRun | None = None) -> str:
    """Return advice on how to start a new run, for when resuming is impossible."""
    if chosen_run:
        # `mlx_report resume` cannot start a new run, so the advice is about the launcher.
        return str(
            suggest_restart_from_save(chosen_run) or "Repeat the command that started the run"
        )
    if not weights_file.exists():
        return "Remove --resume to start a new run"
    return (
        "To continue training from those weights, pass --resume-adapter-file "
        f"{shlex.quote(str(weights_file))} instead of --resume"
    )


def _format_resume_commands(runs: list[StoredRun], exclude: StoredRun | None = None) -> str:
    """Return a sentence with the commands to resume the runs that have a checkpoint, or ""."""
    if exclude:
        runs = [run for run in runs if run.path != exclude.path]
        lead = "To continue another run here"
    else:
        lead = "To resume from a run's own checkpoint"
    resumable = [run for run in runs if list_checkpoints(run.path)]
    if not resumable:
        return ""
    commands = [make_resume_action(run.path).command for run in resumable[:_MAX_LISTED_RUNS]]
    sentence = f"{lead}: {'; '.join(commands)}"
    if len(resumable) > _MAX_LISTED_RUNS:
        sentence += f"; and {len(resumable) - _MAX_LISTED_RUNS} more"
    return sentence


def _describe_relevant_changes(run: StoredRun, config: TrainingConfig) -> dict[str, str]:
    """Describe each setting that differs from the run's and matters to a resume, by its name."""
    ignored = {*config.names_with_role(Role.LABEL | Role.FIRST_START), *RETIRED_SETTINGS}
    if run.training_config.data_fingerprint and config.data_fingerprint:
        ignored.add("data")  # The files may move, as long as their contents stay the same.
    earlier_model = Path(run.environment.get("directory") or ".", run.training_config.model)
    # A local model may move too, if the run has its checksums.
    has_checksums = not run.is_of_version_0_1 and Path(config.model).is_dir()
    if has_checksums or earlier_model.resolve() == Path(config.model).resolve():
        ignored.add("model")
    changes = describe_config_changes(run.config, config.values)
    return {name: text for name, text in changes.items() if name not in ignored}
