"""Running a sweep's trials, each in a process of the ordinary launcher.

A sweep stores nothing of its own. What is left to do follows from the trials' runs, so repeating
the command continues it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import yaml

from mlx_report.analysis.trials import get_progress, sort_by_best_so_far
from mlx_report.callbacks.delivery.notifications import TARGETS_VARIABLE
from mlx_report.data.trained_rows import compute_data_fingerprint
from mlx_report.evaluation.batching import Progress
from mlx_report.integrations.mlx_lm.settings import read_yaml
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.run import StoredRun
from mlx_report.training.sweep.plan import Round, SweepPlan, Trial
from mlx_report.utils.config import to_json_config
from mlx_report.utils.files import lock_folder, write_bytes
from mlx_report.utils.formatting import human_readable_time
from mlx_report.utils.messages import UsageError, warn, warn_if_slow
from mlx_report.utils.system.subprocesses import end_with_this_process, start_process
from mlx_report.utils.training_config import Role

SETTINGS_FILE = "settings.yaml"
LOG_FILE = "train.log"
_POLL_SECONDS = 2.0
_QUIET_SECONDS = 10.0  # A longer wait gets a message.
_SECONDS_BETWEEN_MESSAGES = 30.0
_HARMLESS_SETTINGS = ("report_to", "project_name", "grad_checkpoint", "allow_sleep")


class TrialOutcome(NamedTuple):
    """The state of a trial after a round.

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
        UsageError: The folder is in use, or holds a sweep with other settings or data. Or every
            trial failed.
    """
    plan.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_folder(plan.folder, wait=False))
        except BlockingIOError:
            raise UsageError(f"{plan.folder} is in use by another sweep or training run") from None
        write_settings(plan)
        _run_rounds(plan, report)
    runs = [trial.find_run() for trial in plan.trials]
    return [run for run in runs if run is not None]


def write_settings(plan: SweepPlan) -> None:
    """Write each trial's settings, or raise UsageError if it was trained with other ones."""
    data_fingerprint = compute_data_fingerprint(plan.trials[0].config.data)
    for trial in plan.trials:
        _check_unchanged(trial, data_fingerprint)
    for trial in plan.trials:
        settings = yaml.safe_dump(_get_settings(trial), allow_unicode=True)
        write_bytes(trial.folder / SETTINGS_FILE, settings.encode())


def _run_rounds(plan: SweepPlan, report: Callable[[TrialOutcome], None]) -> None:
    queue = plan.trials
    for current in plan.rounds:
        queue, failures = _run_round(queue, current, report)
        if not queue:
            last = failures[-1]
            raise UsageError(
                f"every trial failed. {last.trial.name}: {last.problem}. Its output is in "
                f"{last.trial.folder / LOG_FILE}"
            )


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
    # The trial of a sweep that was killed may still be saving its checkpoint.
    waiting = f"waiting for another process to finish training {trial.name}"
    with warn_if_slow(waiting, _QUIET_SECONDS), lock_folder(trial.folder):
        before = trial.find_run()
    if before is not None and _has_reached(before, step):
        return TrialOutcome(trial, step, before, None)
    if before is not None and before.status == "diverged":
        return TrialOutcome(trial, step, before, _describe_ending(before))

    exit_code = _launch(trial, step, before)
    run = trial.find_run()
    if run is not None and _has_reached(run, step):
        return TrialOutcome(trial, step, run, None)
    # A launch that cannot resume leaves the run with the status of its last session.
    if run is not None and (before is None or run.last_started != before.last_started):
        if run.status == "interrupted":
            raise KeyboardInterrupt
        if run.reason:
            return TrialOutcome(trial, step, run, _describe_ending(run))
    return TrialOutcome(trial, step, run, _describe_exit(trial, exit_code))


def _has_reached(run: StoredRun, step: int) -> bool:
    """Return whether a run has ended properly at a step or, if that is not its last, passed it."""
    steps_done = run.summary.step or 0
    if run.status in ("finished", "stopped"):
        return steps_done >= step or get_progress(run) == 1
    return steps_done > step


def _describe_ending(run: StoredRun) -> str:
    return f"{run.status} ({run.reason})"


def _describe_exit(trial: Trial, exit_code: int) -> str:
    """Describe why the launcher ended, from its exit code or the last line of its log."""
    if exit_code < 0:
        return f"killed by signal {-exit_code}, perhaps for lack of memory"
    lines = (trial.folder / LOG_FILE).read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"exited with {exit_code}"


def _launch(trial: Trial, step: int, run: StoredRun | None) -> int:
    """Run the launcher, and return its exit code. However the sweep ends, the trial does too."""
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
    first_step = min(run.summary.step or 0, step) if run and can_resume else 0
    try:
        with end_with_this_process(process, signal.SIGTERM):
            steps = _watch_steps(process, trial, first_step, step)
            for _ in Progress(trial.name).track(steps, step, first_step):
                pass
            _wait_for_exit(process, f"evaluating {trial.name} at step {step:,}")
    finally:
        process.terminate()  # The launcher saves a checkpoint before it exits.
        process.wait()
    return process.returncode


def _wait_for_exit(process: "subprocess.Popen[bytes]", activity: str) -> None:
    """Wait for a process, and say what it is doing if that takes long."""
    start_time = time.monotonic()
    timeout = _QUIET_SECONDS
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
            return
        warn(f"{activity}, for {human_readable_time(time.monotonic() - start_time)} so far")
        timeout = _SECONDS_BETWEEN_MESSAGES


def _watch_steps(
    process: "subprocess.Popen[bytes]", trial: Trial, steps_seen: int, last_step: int
) -> Iterator[list[int]]:
    """Yield the steps that a trial has done since the last time, up to its last or its exit."""
    while steps_seen < last_step:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return
        run = trial.find_run()
        new_steps = list(range(steps_seen, (run.summary.step or 0) if run else 0))
        steps_seen += len(new_steps)
        yield new_steps


def _get_settings(trial: Trial) -> dict[str, object]:
    values = to_json_config(trial.config.values)
    return {name: value for name, value in values.items() if value is not None}


def _check_unchanged(trial: Trial, data_fingerprint: dict[str, str]) -> None:
    """Refuse to mix a trial that was trained with other settings or data into this sweep."""
    file = trial.folder / SETTINGS_FILE
    run = trial.find_run()
    if not file.exists() or run is None or not run.summary.step:
        return
    before = read_yaml(str(file))
    now = _get_settings(trial)
    harmless = trial.config.names_with_role(Role.LABEL) + list(_HARMLESS_SETTINGS)
    changed = sorted(
        name
        for name in before.keys() | now.keys()
        if before.get(name) != now.get(name) and name not in harmless
    )
    if changed:
        raise UsageError(
            f"{trial.folder} was trained with a different {', '.join(changed)}. Repeat that "
            "sweep's command to continue it, or pass a new --adapter-path"
        )
    trained_on = run.training_config.data_fingerprint
    if trained_on and trained_on != data_fingerprint:
        raise UsageError(
            f"the data in {trial.config.data} has changed since {trial.folder} was trained. "
            "Restore it, or pass a new --adapter-path"
        )
