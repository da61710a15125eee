"""Running a sweep's trials, each in a process of the ordinary launcher.

A sweep stores nothing of its own. What is left to do follows from the trials' runs, so repeating
the command continues it.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import yaml

from mlx_report.analysis.trials import get_progress, sort_by_best_so_far
from mlx_report.callbacks.delivery.notifications import TARGETS_VARIABLE
from mlx_report.evaluation.batching import Progress
from mlx_report.integrations.mlx_lm.settings import read_yaml
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.training.sweep.plan import Round, SweepPlan, Trial
from mlx_report.utils.config import to_json_config
from mlx_report.utils.files import write_bytes
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.subprocesses import start_process
from mlx_report.utils.training_config import Role

SETTINGS_FILE = "settings.yaml"
LOG_FILE = "train.log"
_POLL_SECONDS = 2.0
_HARMLESS_SETTINGS = ("report_to", "project_name", "grad_checkpoint", "allow_sleep")


class TrialOutcome(NamedTuple):
    """Where a trial stands after a round.

    Attributes:
        run: Its run, unless it failed before it had one.
        problem: Why it did not reach `step`, or None if it did.
    """

    trial: Trial
    step: int
    run: StoredRun | None
    problem: str | None


def run_sweep(plan: SweepPlan, report: Callable[[TrialOutcome], None]) -> list[StoredRun]:
    """Train the trials round by round, and return their runs.

    Args:
        report: Called when a trial has done a round, or has failed.

    Raises:
        UsageError: The folder holds a sweep with other settings, or every trial failed.
    """
    for trial in plan.trials:
        _check_same_settings(trial)
    for trial in plan.trials:
        settings = yaml.safe_dump(_get_settings(trial), allow_unicode=True)
        write_bytes(trial.folder / SETTINGS_FILE, settings.encode())

    queue = plan.trials
    for current in plan.rounds:
        queue, failures = _run_round(queue, current, report)
        if not queue:
            last = failures[-1]
            raise UsageError(
                f"every trial failed. {last.trial.name}: {last.problem}. Its output is in "
                f"{last.trial.folder / LOG_FILE}"
            )
    runs = map(_find_run, plan.trials)
    return [run for run in runs if run is not None]


def _run_round(
    queue: list[Trial], current: Round, report: Callable[[TrialOutcome], None]
) -> tuple[list[Trial], list[TrialOutcome]]:
    """Train the first trials of the queue. If one fails, the next takes its place.

    Returns:
        The trials that have not failed, the best first, and the outcomes of those that have.
    """
    waiting = list(queue)
    done: dict[StoredRun, TrialOutcome] = {}
    failures = []
    while waiting and len(done) < current.trials:
        trial = waiting.pop(0)
        outcome = _train_until(trial, trial.get_stop_step(current.share))
        report(outcome)
        if outcome.run is None or outcome.problem is not None:
            failures.append(outcome)
        else:
            done[outcome.run] = outcome
    ranked = sort_by_best_so_far({run: outcome.step for run, outcome in done.items()})
    return [*(done[run].trial for run in ranked), *waiting], failures


def _train_until(trial: Trial, step: int) -> TrialOutcome:
    """Train a trial up to a step, unless an earlier command has done that."""
    run = _find_run(trial)
    while run is not None and run.status == "running":  # It has outlived a sweep that was killed.
        time.sleep(_POLL_SECONDS)
        run = _find_run(trial)
    is_settled = run is not None and (_has_reached(run, step) or run.status == "diverged")
    exit_code = 0 if is_settled else _launch(trial, step, run)
    run = _find_run(trial)
    if run is not None and _has_reached(run, step):
        return TrialOutcome(trial, step, run, None)
    if run is not None and run.status == "interrupted":
        raise KeyboardInterrupt
    return TrialOutcome(trial, step, run, _describe_failure(trial, run, exit_code))


def _has_reached(run: StoredRun, step: int) -> bool:
    """Return whether a run has ended properly at a step or, if that is not its last, passed it."""
    steps_done = run.summary.step or 0
    if run.status in ("finished", "stopped"):
        return steps_done >= step or get_progress(run) == 1
    return steps_done > step


def _describe_failure(trial: Trial, run: StoredRun | None, exit_code: int) -> str:
    if run is not None and run.reason:
        return f"{run.status} ({run.reason})"
    if exit_code < 0:
        return f"killed by signal {-exit_code}, perhaps for lack of memory"
    lines = (trial.folder / LOG_FILE).read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"exited with {exit_code}"


def _launch(trial: Trial, step: int, run: StoredRun | None) -> int:
    """Run the launcher, and return its exit code. If the sweep is interrupted, so is the trial."""
    arguments = ["-m", "mlx_report", "lora", "--config", str(trial.folder / SETTINGS_FILE)]
    if step < trial.config.iters:
        arguments += ["--stop-at", str(step)]
    can_resume = run is not None and bool(list_checkpoints(run.path))
    if can_resume:
        arguments.append("--resume")
    environment = {name: value for name, value in os.environ.items() if name != TARGETS_VARIABLE}
    with (trial.folder / LOG_FILE).open("ab") as log:
        process = start_process(
            sys.executable, *arguments, stdout=log.fileno(), stderr=log.fileno(), env=environment
        )
    try:
        first_step = min(run.summary.step or 0, step) if run and can_resume else 0
        steps = _watch_steps(process, trial, first_step)
        for _ in Progress(trial.name).track(steps, step, first_step):
            pass
    finally:
        process.terminate()  # The launcher saves a checkpoint before it exits.
        process.wait()
    return process.returncode


def _watch_steps(
    process: "subprocess.Popen[bytes]", trial: Trial, steps_seen: int
) -> Iterator[list[int]]:
    """Yield the steps that a trial has done since the last time, until its process ends."""
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return
        run = _find_run(trial)
        new_steps = list(range(steps_seen, (run.summary.step or 0) if run else 0))
        steps_seen += len(new_steps)
        yield new_steps


def _find_run(trial: Trial) -> StoredRun | None:
    """Return a trial's latest run."""
    return next(iter(list_runs_in_log_dir(trial.folder)), None)


def _get_settings(trial: Trial) -> dict[str, object]:
    values = to_json_config(trial.config.values)
    return {name: value for name, value in values.items() if value is not None}


def _check_same_settings(trial: Trial) -> None:
    """Refuse to mix a trial that was trained with other settings into this sweep."""
    file = trial.folder / SETTINGS_FILE
    if not file.exists() or not list_runs_in_log_dir(trial.folder):
        return
    before = read_yaml(str(file))
    now = _get_settings(trial)
    harmless = trial.config.names_with_role(Role.LABEL) + list(_HARMLESS_SETTINGS)
    changed = sorted(
        name
        for name in before.keys() | now.keys()
        if before.get(name) != now.get(name) and name not in harmless
    )
    run = _find_run(trial)
    if changed and run is not None and run.summary.step:
        raise UsageError(
            f"{trial.folder} was trained with another {', '.join(changed)}. Repeat that sweep's "
            "command to continue it, or give a new --adapter-path"
        )
