"""Advice on which weights to use and how to continue, in terms of the tool that made the run."""

from typing import Literal, NamedTuple

from mlx_report.analysis.findings.commands import get_run_argument, make_retrain_action
from mlx_report.runs.checkpoints import MANIFEST_FILE, list_checkpoints
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import (
    find_best_weights,
    find_nearest_intermediate,
    find_weights_at_step,
)
from mlx_report.utils.advice import Action, Advice

RunOrigin = Literal["launcher", "loop", "mlx-lm log", "other log"]


class TrainerSave(NamedTuple):
    """A file of weights that the trainer itself wrote. The field names are JSON keys."""

    step: int
    path: str

    def describe_distance(self, step: int) -> str:
        """Return how far the save is from a step, such as "10 updates later"."""
        gap = abs(self.step - step)
        updates = "one update" if gap == 1 else f"{gap:,} updates"
        direction = "later" if self.step > step else "earlier"
        return f"{updates} {direction}"

    def describe(self, step: int) -> str:
        """Return the save's path, with its distance from a step unless it is at that step."""
        if self.step == step:
            return self.path
        return f"{self.path}, {self.describe_distance(step)}"


def get_run_origin(run: StoredRun) -> RunOrigin:
    """Return what made a run: one of our launchers, a custom loop, or an imported log."""
    if "imported_from" in run.environment:
        return "mlx-lm log" if run.environment.get("trainer", "mlx-lm") else "other log"
    return "launcher" if run.launcher else "loop"


def uses_mlx_lm_flags(run: StoredRun) -> bool:
    """Return whether the run was configured with mlx-lm's flags, so advice can name them."""
    return get_run_origin(run) in ("launcher", "mlx-lm log")


def is_imported_log(run: StoredRun) -> bool:
    """Return whether the run was imported from another trainer's log."""
    return get_run_origin(run).endswith("log")


def find_nearest_save(run: StoredRun, step: int) -> TrainerSave | None:
    """Return the trainer's save nearest to a step, if it can stand in for that step's weights.

    It can if it is nearer to that step than to the end of the run.
    """
    save = _find_save_at_any_distance(run, step)
    if save is None or not step:
        return None
    steps_to_end = (run.summary.step or 0) - step
    return save if abs(save.step - step) <= max(steps_to_end / 2, 1) else None


def _find_save_at_any_distance(run: StoredRun, step: int) -> TrainerSave | None:
    """Return the trainer's save nearest to a step. A path from an imported log may be gone."""
    logged_paths = run.environment.get("saved")
    if isinstance(logged_paths, dict):
        saves = [
            TrainerSave(int(saved_step), str(path))
            for saved_step, path in logged_paths.items()
            if saved_step.isdecimal()
        ]
        return min(saves, key=lambda save: abs(save.step - step), default=None)
    weights = find_nearest_intermediate(run, step)
    return TrainerSave(weights.step or 0, str(weights.file)) if weights else None


def suggest_weights(run: StoredRun, step: int) -> Advice:
    """Advise which saved weights to use, given that those at `step` were the best."""
    if step == 0:
        return Advice("Do not ship this run: training never improved on the starting weights.")
    best = find_best_weights(run)
    if best and best.kind == "best":
        return Advice(f"Use the best weights (step {best.step:,}), not the last ones.")
    warning = "Do not ship the last weights."
    if save := find_nearest_save(run, step):
        distance = "" if save.step == step else f" is {save.describe_distance(step)}"
        nearest = Action.from_arguments(f"The save nearest to step {step:,}{distance}", save.path)
        return Advice.combine(warning, nearest)
    if is_imported_log(run):
        return Advice.combine(warning, f"The log names no save near step {step:,}.")
    if get_run_origin(run) == "loop":
        remedy = "a Protector saves them"
    elif run.training_config.no_keep_best:
        remedy = "train without --no-keep-best"
    else:
        remedy = "train again"
    return Advice.combine(warning, f"The weights of step {step:,} were not kept; {remedy}.")


def suggest_early_stopping(run: StoredRun) -> str:
    """Return a sentence on how to stop the next run before it overfits."""
    remedies = {
        "launcher": "use --early-stop 2",
        "loop": "use Protector(early_stop=2)",
        "mlx-lm log": "use fewer --iters, or mlx_report.lora with --early-stop 2",
        "other log": "stop earlier",
    }
    return f"Next time, {remedies[get_run_origin(run)]}, or add training data."


def make_resume_action(run: object, *flags: str) -> Action:
    """Return the `mlx_report resume` command for a run, given its path or another name for it."""
    return Action.from_arguments("To continue", "mlx_report", "resume", run, *flags)


def suggest_resume(run: StoredRun, name: str | None = None) -> Action | None:
    """Return the resume command for a launcher's run that ended early and has a checkpoint.

    Args:
        name: What the command calls the run, in place of its path.
    """
    has_ended_early = run.status in ("crashed", "failed", "interrupted")
    if has_ended_early and get_run_origin(run) == "launcher" and _has_checkpoint(run):
        return make_resume_action(name or get_run_argument(run))
    return None


def _has_checkpoint(run: StoredRun) -> bool:
    return any((folder / MANIFEST_FILE).exists() for folder in list_checkpoints(run.path))


def suggest_continuing(run: StoredRun, *flags: str) -> Advice:
    """Advise how to continue training: from a checkpoint, or else from the last saved weights.

    Args:
        flags: Flags to add to the resume command.
    """
    if not _has_checkpoint(run):
        return Advice.combine(suggest_restart_from_save(run))
    if get_run_origin(run) == "launcher":
        return Advice.combine(make_resume_action(get_run_argument(run), *flags))
    return Advice("Continue with Protector(resume=True).")


def suggest_training_longer(run: StoredRun) -> Advice:
    """Advise how to train for as many steps again."""
    schedule_note = "Extend its lr_schedule to match." if run.training_config.lr_schedule else ""
    doubled_steps = str(2 * (run.summary.step or 0))
    continuation = suggest_continuing(run, "--iters", doubled_steps)
    return Advice.combine("Train for longer.", schedule_note, continuation)


def suggest_restart_from_save(run: StoredRun) -> Action | None:
    """Return the command, or the flags, to start a new run from the trainer's last save, if any."""
    step = run.summary.step or 0
    save = _find_save_at_any_distance(run, step)
    if get_run_origin(run) == "launcher" and (last_weights := find_weights_at_step(run, step)):
        save = TrainerSave(step, str(last_weights.preferred_path / last_weights.file.name))
    if save is None or not uses_mlx_lm_flags(run):
        return None
    lead = f"To start a new run from the weights of step {save.step:,}"
    action = make_retrain_action(lead, run, {"--resume-adapter-file": save.path})
    if action is not None:
        return action
    lead += f", repeat the training command with a new {run.training_config.output_flag} and"
    return Action.from_arguments(lead, "--resume-adapter-file", save.path)
