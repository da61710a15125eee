"""`LiveRun`: a run that this process is writing, with its journal and background threads."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from threading import get_ident
from typing import Any

import msgspec

from mlx_report.callbacks.delivery.workers import SyncWorkerPool
from mlx_report.callbacks.steps import StepCounter
from mlx_report.callbacks.unused_warning import warn_nothing_logged
from mlx_report.runs.events import End, Pause, Report, Resume, System
from mlx_report.runs.history import History, read_history
from mlx_report.runs.journal import Journal
from mlx_report.runs.layout import Header
from mlx_report.runs.media import Media
from mlx_report.runs.media.folder import MediaFolder
from mlx_report.runs.media.values import Flattener
from mlx_report.runs.records import RunInfo
from mlx_report.runs.results import encode_examples
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_STEP
from mlx_report.utils.messages import UsageError, warn, warn_caller
from mlx_report.utils.metrics import MonitoredMetric, is_training_key
from mlx_report.utils.system.clock import TrainingClock
from mlx_report.utils.system.exit import ExitHooks
from mlx_report.utils.system.sampler import SAMPLED_KEYS, SystemSampler, get_default_probes
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import STATUSES, Status, get_exit_status

# Called with a report's step and its numbers.
Observer = Callable[[int, dict[str, float]], None]

_HEALTH_CHECK_SECONDS = 1.0
_MAX_REASON_LENGTH = 2000

_open_runs: set["LiveRun"] = set()


class LiveRun:
    """A run that this process is writing. All the reporters of one chain share it.

    A "late report" is one that comes after `finish`, such as a test score. It still belongs to the
    run, which is then finished again.

    Args:
        info: What trackers are told about the run.
        header: The contents of `run.json`.
        masker: Hides secrets in the text that is stored.
        is_metric_final: The user chose the monitored metric, so no proposal can replace it.

    Attributes:
        observers: Called on the reporting thread, just before a report is written to the journal.
        finish_callbacks: Called when the run finishes.
        is_forked: This process is a forked child of the one that opened the run.
        is_shared: More than one reporter writes to the run.
        saves_at_stop: The trainer's final weights are saved even if a guard stops it.
        last_step: The step of the latest report, or -1 before the first.
        guard_outcome: The status and reason that replace a plain `finished`, in case the trainer
            has caught a guard's `StopTraining`.
        is_trainer_active: A trainer has begun training, and has not reported its end.
    """

    def __init__(
        self, info: RunInfo, header: Header, masker: Masker, *, is_metric_final: bool
    ) -> None:
        self.info = info
        self.masker = masker
        self.journal = Journal(info.path, header, info.rank)
        self.observers: list[Observer] = []
        self.finish_callbacks: list[Callable[[], None]] = []
        self.is_finished = False
        self.is_forked = False
        self.is_shared = False
        self.is_resumed = False
        self.has_late_reports = False
        self.saves_at_stop = False
        self.is_trainer_active = False
        self.last_step = -1
        self.guard_outcome: tuple[Status, str | None] | None = None
        self.steps = StepCounter()
        self.sync_workers = SyncWorkerPool(info.finish_timeout)
        self._is_metric_final = is_metric_final
        self._flattener = Flattener(reserved=SAMPLED_KEYS)
        self._sampler: SystemSampler | None = None
        self._last_sample_second = -1
        self._next_health_check = 0.0

        self._end = End("finished", None)
        self._idle_since = 0.0
        self._has_trained_late = False
        self._late_exit_hooks: ExitHooks | None = None

        self._thread_state = threading.local()
        self._thread_state.is_training = True
        self._last_reporting_thread = get_ident()
        self._thread_failure: tuple[int, BaseException] | None = None

        self.clock = TrainingClock(self._record_pause)
        _open_runs.add(self)

    @property
    def objective(self) -> MonitoredMetric | None:
        """The monitored metric, which decides which weights are best."""
        return self.journal.header.objective

    def propose_metric(
        self, metric: MonitoredMetric, *, replace: bool = False, final: bool = False
    ) -> None:
        """Set the run's monitored metric if it has none.

        Args:
            metric: The metric to monitor.
            replace: Also replace an earlier proposal, unless that was final.
            final: Like `replace`, and no later proposal can change the metric.
        """
        if self._is_metric_final:
            return
        if final or replace or self.objective is None:
            self._is_metric_final = final
            self.journal.amend_header(objective=metric)

    def record_best_folder(self, folder: Path) -> None:
        """Store the path of best weights that are kept outside the run's folder.

        A path inside `log_dir` is stored as a relative one, so that `log_dir` can be moved.
        """
        folder = folder.resolve()
        is_in_log_dir = folder.is_relative_to(self.info.log_dir)
        path = os.path.relpath(folder, self.info.path) if is_in_log_dir else str(folder)
        self.journal.amend_header(best_path=escape_surrogates(path))

    def keys(self) -> list[str]:
        """Return the sorted names of the metrics that this process has reported."""
        return sorted(self._flattener.keys)

    def history(self) -> History:
        """Read everything that this rank's journal holds so far."""
        return read_history(self.journal.path)

    def resume_at(self, step: int | None) -> None:
        """Roll back the reports after `step`. With None, continue after the last report."""
        self.is_resumed = True
        if step is not None:
            self.journal.append(Resume(step))
        self.steps = StepCounter.from_history(self.history())
        self.last_step = self.steps.highest

    def skip_to(self, step: int) -> None:
        """Make the next report that has no step follow this one.

        Raises:
            UsageError: The run is already past that step.
        """
        if step < self.steps.highest:
            raise UsageError(
                f"cannot start at step {step:,}: the run has already reached step "
                f"{self.steps.highest:,}. To roll it back, also pass resume={self.info.id!r}"
            )
        self.steps.highest = step

    def start_system_sampler(self, interval: float) -> None:
        """Log system metrics every `interval` seconds, unless no thread can be started."""
        with contextlib.suppress(RuntimeError):
            self._sampler = SystemSampler(
                self._write_system_metrics, interval, get_default_probes()
            )

    def _record_pause(self, seconds: float) -> None:
        """Record time that does not count as training, such as while the machine slept."""
        self._next_health_check = 0.0  # If the clock was set back, the check would be far off.
        self.journal.append(Pause(seconds))

    def _write_system_metrics(self, readings: dict[str, float]) -> None:
        """Write a sample of system metrics, at most one for each second of the run."""
        second = int(time.time() - self.journal.header.started)
        if second > self._last_sample_second and not self.is_finished:
            self._last_sample_second = second
            self.journal.append(System(second, readings))

    def try_write_fast(self, report: Mapping[Any, Any], step: Any) -> bool:
        """Write a report of finite Python numbers under known keys, or else return False.

        This is the hot path. Between two training steps the CPU's caches are cold, and each call or
        builtin costs microseconds. Doing the checks in one inline loop halves the cost of a report.
        """
        values = {**report}
        if step is None:
            step = values.pop("iteration", None)
        elif "iteration" in values:
            return False
        known_keys = self._flattener.keys
        for key in values:
            value = values[key]
            if type(value) is float:
                if not (key in known_keys and -1e308 < value < 1e308):  # NaN fails too.
                    return False
            elif not (type(value) is int and key in known_keys and 0 <= value <= MAX_STEP):
                return False
        now = time.time()
        if (
            type(step) is not int
            or not 0 <= step <= MAX_STEP
            or now >= self._next_health_check
            or not values
            or not self.steps.try_record_fast(values, step)
        ):
            return False
        self.last_step = step
        self._last_reporting_thread = get_ident()
        if self.observers:
            for observer in self.observers:
                observer(step, values)
        self.journal.append_finite(Report(step, now, values))
        return True

    def write(self, report: Mapping[Any, Any], step: int | None) -> None:
        """Pass a report to the observers, and write it to the journal, even after `finish`.

        Without a step, it follows the highest so far. Now and then, this also checks that the run's
        folder is in place and that no tracker is stuck.
        """
        values, media, examples, sdk_objects = self._flattener.flatten(report)
        step = self.steps.record({**values, **dict.fromkeys(media)}, step)
        self.last_step = step
        self._thread_state.is_training = True
        self._last_reporting_thread = get_ident()
        for observer in self.observers:
            observer(step, values)
        self.clock.now()  # After a sleep, this puts the pause in the journal before the report.
        if self.is_finished:
            is_still_training = self.has_late_reports and any(map(is_training_key, values))
            if not is_still_training:
                self._record_pause(time.time() - self._idle_since)
        for key, per_example in examples.items():
            # Each training batch has different examples, so they could never be compared.
            if math.isfinite(values[key]) and not is_training_key(key):
                self.journal.append(*encode_examples(self.info.path, step, key, per_example))
        now = time.time()
        for key, sdk_object in sdk_objects.items():
            self.sync_workers.hand_over(sdk_object, key, step, now)
        if values or media:
            self._append_report(Report(step, now, values), media)
        if self.is_finished:
            self._has_trained_late |= any(map(is_training_key, values))
            self._record_late_report()
        elif now >= self._next_health_check:
            self._next_health_check = now + _HEALTH_CHECK_SECONDS
            self.journal.repair()
            self.sync_workers.warn_if_stuck()

    def _append_report(self, report: Report, media: dict[str, Media]) -> None:
        """Append a report. If its line would be too long, give each media value its own line."""
        media_folder = MediaFolder(self.info.path)
        descriptions = {key: media_folder.describe(value) for key, value in media.items()}
        try:
            entry = msgspec.structs.replace(report, media=descriptions or None)
            self.journal.append(entry, media_folder.added)
        except ValueError as error:
            line_count = len(media) + (1 if report.values else 0)
            if line_count == 1:  # It cannot be split further.
                first_key = next(iter(media or report.values))
                warn_caller(f"cannot log {first_key[:80]!r}: {error}")
                return
            if report.values:
                self._append_report(report, {})
            for key, value in media.items():
                self._append_report(Report(report.step, report.time, {}), {key: value})

    def _record_late_report(self) -> None:
        """Arrange for a report that came after `finish` to reach the trackers at exit."""
        self._idle_since = time.time()
        if self.has_late_reports:
            return
        self.has_late_reports = True
        if threading.main_thread().is_alive():
            self._late_exit_hooks = ExitHooks(self._finish_at_exit, self.on_thread_failure)
        else:  # Python is shutting down.
            warn(
                "metrics were logged after finish(). They are saved in the run's journal; send "
                "them to trackers with `mlx_report sync`"
            )

    def _finish_at_exit(self, error: BaseException | None) -> None:
        """Send the late reports. An error fails the run only if training had continued."""
        self.finish(*get_exit_status(error if self._has_trained_late else None))

    def on_thread_failure(self, error: BaseException) -> None:
        """Remember the calling thread's uncaught error, if this thread was reporting.

        The run then ends with that error, unless another thread continues the training.
        """
        is_training = getattr(self._thread_state, "is_training", False)
        if is_training or self._last_reporting_thread == get_ident():
            self._thread_failure = (self.last_step, error)

    def flush(self) -> None:
        """Wait until the disk and the trackers have every report so far.

        A finished run is finished again, which sends any reports that came after its end.
        """
        if self.is_finished:
            self.finish(self._end.status, self._end.reason)
        else:
            self.journal.sync()
            self.sync_workers.wait(None)

    def finish(self, status: Status, reason: str | None) -> None:
        """End the run. After late reports, end it again, with the worse of the two outcomes."""
        if self.is_forked or (self.is_finished and not self.has_late_reports):
            return
        status, reason = self._resolve_outcome(status, reason)
        was_finished = self.is_finished
        is_worse = STATUSES.index(status) < STATUSES.index(self._end.status)  # worst first
        if is_worse or not was_finished:
            if reason:
                reason = escape_surrogates(self.masker.mask_text(reason)[:_MAX_REASON_LENGTH])
            self._end = End(status, reason)
        if was_finished:
            self._record_pause(time.time() - self._idle_since)
        elif status == "finished" and self._is_empty():
            warn_nothing_logged()
        self._mark_finished()
        self._idle_since = time.time()
        self.journal.end(self._end.status, self._end.reason)
        if was_finished:
            self.sync_workers.restart()
        self.sync_workers.wait(self._end.status)

    def _resolve_outcome(self, status: Status, reason: str | None) -> tuple[Status, str | None]:
        """Replace `finished` if the training thread died, or if an exception was caught."""
        if status == "finished" and self._thread_failure is not None:
            failed_step, error = self._thread_failure
            if self.last_step <= failed_step:  # Otherwise another thread continued the training.
                status, reason = get_exit_status(error)
        if status == "finished" and reason is None and self.guard_outcome is not None:
            return self.guard_outcome
        if status == "finished" and self.is_trainer_active:
            return "interrupted", "the trainer's train() ended with an exception"
        return status, reason

    def _is_empty(self) -> bool:
        """Return whether this is rank 0 and nothing has been logged."""
        if self.info.rank != 0 or self.last_step >= 0:  # A trainer may call only rank 0.
            return False
        return self.history().step is None  # A forked child may have logged.

    def _mark_finished(self) -> None:
        """Stop the clock and the sampler, drop the observers, and call the finish callbacks."""
        self._has_trained_late = False
        self.clock.stop()
        if self._sampler is not None:
            self._sampler.stop()
        if self._late_exit_hooks is not None:
            self._late_exit_hooks.remove()
        self.is_finished = True
        self.is_trainer_active = False
        self.has_late_reports = False
        self._next_health_check = 0.0  # This keeps a late report off the fast path.
        _open_runs.discard(self)
        callbacks = self.finish_callbacks
        self.finish_callbacks = []
        self.observers = []
        for callback in callbacks:
            callback()

    def abort(self) -> None:
        """Mark the run as interrupted without waiting for trackers, just before a forced exit."""
        if not self.is_finished:
            self.journal.append(End("interrupted", "without saving"))

    def detach_after_fork(self) -> None:
        """Leave the background work to the parent process. Call this in a forked child.

        The child may still append to the journal. The parent's sync workers deliver its reports.
        """
        self.is_forked = True
        self.sync_workers.detach_after_fork()
        self.sync_workers = SyncWorkerPool(self.info.finish_timeout)
        self._sampler = None
        self.observers = []
        self.journal.detach_after_fork()


def find_open_run(path: Path) -> LiveRun | None:
    """Return the run that this process is writing in the folder `path`, if there is one."""
    return next((run for run in list(_open_runs) if run.info.path == path), None)


def _detach_runs_after_fork() -> None:
    while _open_runs:
        _open_runs.pop().detach_after_fork()


os.register_at_fork(after_in_child=_detach_runs_after_fork)
