"""Next steps that fit a run: the launcher's flags, a loop's classes, or a log's own trainer."""

from typing import Literal, NamedTuple

from mlx_report.runs.checkpoints import MANIFEST_FILE, list_checkpoints
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import (
    find_best_weights,
    find_nearest_intermediate,
    find_weights_at_step,
)
from mlx_report.utils.advice import Action, Advice

Origin = Literal["launcher", "loop", "mlx-lm log", "other log"]


class Save(NamedTuple):
    """A file of weights that the trainer wrote."""

    step: int
    path: str

    def distance_from(self, step: int) -> str:
        gap = abs(self.step - step)
        updates = "one update" if gap == 1 else f"{gap:,} updates"
        return f"{updates} {'later' if self.step > step else 'earlier'}"

    def describe(self, step: int) -> str:
        return self.path if self.step == step else f"{self.path}, {self.distance_from(step)}"


def get_run_origin(run: StoredRun) -> Origin:
    if "imported_from" in run.environment:
        return "mlx-lm log" if run.environment.get("trainer", "mlx-lm") else "other log"
    return "launcher" if run.launcher else "loop"


def has_flags(run: StoredRun) -> bool:
    return get_run_origin(run) in ("launcher", "mlx-lm log")


def find_nearest_save(run: StoredRun, step: int) -> Save | None:
    """One that can stand in for the weights of a step: it is nearer to that than to the end."""
    save, to_the_end = _nearest(run, step), (run.summary.step or 0) - step
    return save if save and step and abs(save.step - step) <= max(to_the_end / 2, 1) else None


def _nearest(run: StoredRun, step: int) -> Save | None:
    """Among the trainer's own files. A log's are as it printed them, and may be gone."""
    if isinstance(logged := run.environment.get("saved"), dict):
        saves = [Save(int(at), str(path)) for at, path in logged.items() if at.isdecimal()]
        return min(saves, key=lambda save: abs(save.step - step), default=None)
    weights = find_nearest_intermediate(run, step)
    return Save(weights.step or 0, str(weights.file)) if weights else None


def good_weights(run: StoredRun, step: int) -> Advice:
    """Which weights to use, given that those at `step` were the best."""
    if step == 0:
        return Advice("No trained weights were better than the starting ones, so ship none.")
    if (best := find_best_weights(run)) and best.kind == "best":
        return Advice(f"Ship the best weights, of step {best.step:,}, and not the last.")
    not_the_last = "Do not ship the last weights."
    if save := find_nearest_save(run, step):
        distance = "" if save.step == step else f" is {save.distance_from(step)}"
        nearest = Action.from_arguments(f"The save nearest to step {step:,}{distance}", save.path)
        return Advice.combine(not_the_last, nearest)
    if get_run_origin(run).endswith("log"):
        return Advice.combine(not_the_last, f"The log names no save near step {step:,}.")
    how = "train again"
    if get_run_origin(run) == "loop":
        how = "a Protector keeps them"
    elif run.recipe.no_keep_best:
        how = "leave out --no-keep-best"
    return Advice.combine(not_the_last, f"Those of step {step:,} were not kept; {how}.")


def stop_sooner(run: StoredRun) -> str:
    means = {
        "launcher": "use --early-stop 2",
        "loop": "use Protector(early_stop=2)",
        "mlx-lm log": "use fewer --iters, or mlx_report.lora with --early-stop 2",
        "other log": "stop sooner",
    }
    return f"Next time {means[get_run_origin(run)]}, or more data."


def make_resume_action(run: object, *flags: str) -> Action:
    """`run` is its path, or another name that the command takes."""
    return Action.from_arguments("To go on", "mlx_report", "resume", run, *flags)


def suggest_resume(run: StoredRun, name: str | None = None) -> Action | None:
    """For a launcher's run that was cut short and has a checkpoint. `name` replaces its path."""
    is_cut_short = run.status in ("crashed", "failed", "interrupted")
    if is_cut_short and get_run_origin(run) == "launcher" and _has_checkpoint(run):
        return make_resume_action(name or run.path)
    return None


def _has_checkpoint(run: StoredRun) -> bool:
    return any((folder / MANIFEST_FILE).exists() for folder in list_checkpoints(run.path))


def going_on(run: StoredRun, *flags: str) -> Advice:
    """How to continue from what the run has left."""
    if _has_checkpoint(run):
        if get_run_origin(run) == "launcher":
            return Advice.combine(make_resume_action(run.path, *flags))
        return Advice("Protector(resume=True) goes on.")
    return Advice.combine(suggest_restart_from_save(run))


def suggest_restart_from_save(run: StoredRun) -> Action | None:
    """How to start a new run from the trainer's own files, if it left any."""
    step = run.summary.step or 0
    save = _nearest(run, step)
    if get_run_origin(run) == "launcher" and (last := find_weights_at_step(run, step)):
        save = Save(step, str(last.file))
    if save is None or not has_flags(run):
        return None
    lead = (
        f"To train on from step {save.step:,} and count the steps anew, give the command that "
        f"began it a new {run.recipe.output_flag}, and add"
    )
    return Action.from_arguments(lead, "--resume-adapter-file", save.path)
