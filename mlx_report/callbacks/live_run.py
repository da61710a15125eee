"""A run that is being written: its journal, and the threads behind it."""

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

from mlx_report.callbacks.delivery.workers import Relays
from mlx_report.callbacks.steps import StepCounter
from mlx_report.callbacks.unused import warn_nothing_logged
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

Observer = Callable[[int, dict[str, float]], None]

_CHECK_SECONDS = 1.0
_MAX_REASON = 2000

_open_runs: set["LiveRun"] = set()


class LiveRun:
    """Shared by all the reporters of one chain.

    `observers` get each report's step and numbers just before the journal does, on the reporting
    thread. `closers` are called when the run finishes.
    """

    def __init__(
        self, info: RunInfo, header: Header, masker: Masker, *, objective_is_settled: bool
    ) -> None:
        self.info, self.masker = info, masker
        self.journal = Journal(info.path, header, info.rank)
        self.observers: list[Observer] = []
        self.closers: list[Callable[[], None]] = []
        self.finished = self.forked = self.shared = self.resumed = self.has_late_reports = False
        self.last_step = -1
        # Replaces a plain `finished`, if the trainer has caught a guard's `StopTraining`.
        self.guard_outcome: tuple[Status, str | None] | None = None
        self.steps = StepCounter()
        self._has_trained_late = False
        self._objective_is_settled = objective_is_settled
        self._flattener = Flattener(reserved=SAMPLED_KEYS)
        self.relays = Relays(info.finish_timeout)
        self._sampler: SystemSampler | None = None
        self._last_second = -1
        self._next_check = self._idle_since = 0.0
        self._end = End("finished", None)
        self._late_hooks: ExitHooks | None = None
        self._this_thread = threading.local()
        self._this_thread.trains, self._last_thread = True, get_ident()
        self._thread_failure: tuple[int, BaseException] | None = None
        self.clock = TrainingClock(self._note_pause)
        _open_runs.add(self)

    @property
    def objective(self) -> MonitoredMetric | None:
        return self.journal.header.objective

    def propose(
        self, objective: MonitoredMetric, *, replace: bool = False, settle: bool = False
    ) -> None:
        """Give the run an objective if it has none.

        `replace` also replaces one that was merely proposed, and `settle` does so for good.
        """
        if not self._objective_is_settled and (settle or replace or self.objective is None):
            self._objective_is_settled = settle
            self.journal.amend_header(objective=objective)

    def note_best_folder(self, folder: Path) -> None:
        """Tell readers of best weights outside the run. Within `log_dir`, they move with it."""
        folder = folder.resolve()
        inside = folder.is_relative_to(self.info.log_dir)
        path = os.path.relpath(folder, self.info.path) if inside else str(folder)
        self.journal.amend_header(best_path=escape_surrogates(path))

    def keys(self) -> list[str]:
        """Those that this process has reported."""
        return sorted(self._flattener.keys)

    def history(self) -> History:
        """All that this rank's journal says so far."""
        return read_history(self.journal.path)

    def resume_at(self, step: int | None) -> None:
        """Take back the reports after a step or, without one, go on after the last."""
        self.resumed = True
        if step is not None:
            self.journal.append(Resume(step))
        self.steps = StepCounter.resumed(self.history())
        self.last_step = self.steps.highest

    def skip_to(self, step: int) -> None:
        """Make the next report that has no step follow this one.

        Raises:
            UsageError: The run is already past that step.
        """
        if step < self.steps.highest:
            raise UsageError(
                f"cannot start at step {step:,}: the run has reached step {self.steps.highest:,}. "
                f"To roll it back, also pass resume={self.info.id!r}"
            )
        self.steps.highest = step

    def sample_machine(self, interval: float) -> None:
        with contextlib.suppress(RuntimeError):
            self._sampler = SystemSampler(self._write_sample, interval, get_default_probes())

    def _note_pause(self, seconds: float) -> None:
        self._next_check = 0.0  # With the clock set back, it would be far off.
        self.journal.append(Pause(seconds))

    def _write_sample(self, readings: dict[str, float]) -> None:
        second = int(time.time() - self.journal.header.started)
        if second > self._last_second and not self.finished:
            self._last_second = second
            self.journal.append(System(second, readings))

    def write_plain(self, report: Mapping[Any, Any], step: Any) -> bool:
        """Write the usual report: finite Python numbers under known keys. Decline any other.

        Between two training steps the CPU's caches are cold, and each call or builtin costs
        microseconds. Hence one loop, here, which halves the cost of a report.
        """
        values = {**report}
        if step is None:
            step = values.pop("iteration", None)
        elif "iteration" in values:
            return False
        known = self._flattener.keys
        for key in values:
            value = values[key]
            if type(value) is float:
                if not (key in known and -1e308 < value < 1e308):  # NaN fails too.
                    return False
            elif not (type(value) is int and key in known and 0 <= value <= MAX_STEP):
                return False
        now = time.time()
        if (
            type(step) is not int
            or not 0 <= step <= MAX_STEP
            or now >= self._next_check
            or not values
            or not self.steps.record_if_later(values, step)
        ):
            return False
        self.last_step, self._last_thread = step, get_ident()
        if self.observers:
            for observer in self.observers:
                observer(step, values)
        self.journal.append_finite(Report(step, now, values))
        return True

    def write(self, report: Mapping[Any, Any], step: int | None) -> None:
        """Write any report. Without a step, it follows the highest so far."""
        values, media, examples = self._flattener.flatten(report)
        step = self.steps.record({**values, **dict.fromkeys(media)}, step)
        self.last_step, self._this_thread.trains, self._last_thread = step, True, get_ident()
        for observer in self.observers:
            observer(step, values)
        self.clock.now()  # After a sleep, the pause goes into the journal before this report.
        if self.finished and not (self.has_late_reports and any(map(is_training_key, values))):
            self._note_pause(time.time() - self._idle_since)
        for key, each in examples.items():
            # A training batch has other examples each time, so nothing could be set beside them.
            if math.isfinite(values[key]) and not is_training_key(key):
                self.journal.append(*encode_examples(self.info.path, step, key, each))
        now = time.time()
        if values or media:
            self._append(Report(step, now, values), media)
        if self.finished:
            self._has_trained_late |= any(map(is_training_key, values))
            self._note_late_report()
        elif now >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            self.journal.repair()
            self.relays.name_the_stuck()

    def _append(self, report: Report, media: dict[str, Media]) -> None:
        """If the media make the line too long, each gets a line to itself."""
        files = MediaFolder(self.info.path)
        described = {key: files.describe(value) for key, value in media.items()}
        try:
            self.journal.append(
                msgspec.structs.replace(report, media=described or None), files.added
            )
        except ValueError as error:
            if len(media) + bool(report.values) == 1:
                warn_caller(f"cannot log {next(iter(media or report.values))[:80]!r}: {error}")
                return
            if report.values:
                self._append(report, {})
            for key, value in media.items():
                self._append(Report(report.step, report.time, {}), {key: value})

    def _note_late_report(self) -> None:
        self._idle_since = time.time()
        if self.has_late_reports:
            return
        self.has_late_reports = True
        if threading.main_thread().is_alive():
            self._late_hooks = ExitHooks(self._finish_at_exit, self.note_dying_thread)
        else:  # Python is shutting down.
            warn(
                "a report came after finish(). It is in the journal, and `mlx_report sync` sends "
                "it to trackers"
            )

    def _finish_at_exit(self, error: BaseException | None) -> None:
        """Send the late reports. An error fails the run only if training had continued."""
        self.finish(*get_exit_status(error if self._has_trained_late else None))

    def note_dying_thread(self, error: BaseException) -> None:
        """Called on a thread that is dying. If it was reporting, the run may have died with it."""
        if getattr(self._this_thread, "trains", False) or self._last_thread == get_ident():
            self._thread_failure = self.last_step, error

    def flush(self) -> None:
        if self.finished:
            self.finish(self._end.status, self._end.reason)
        else:
            self.journal.sync()
            self.relays.wait(None)

    def finish(self, status: Status, reason: str | None) -> None:
        """End the run. After late reports, end it again, with the worse of the two outcomes."""
        if self.forked or (self.finished and not self.has_late_reports):
            return
        if status == "finished" and self._thread_failure is not None:
            step, error = self._thread_failure
            if self.last_step <= step:  # Otherwise another thread has trained on.
                status, reason = get_exit_status(error)
        if (status, reason) == ("finished", None) and self.guard_outcome is not None:
            status, reason = self.guard_outcome
        if STATUSES.index(status) < STATUSES.index(self._end.status) or not self.finished:
            self._end = End(
                status, reason and escape_surrogates(self.masker.mask_text(reason)[:_MAX_REASON])
            )
        again = self.finished
        if again:
            self._note_pause(time.time() - self._idle_since)
        elif status == "finished" and self._is_empty():
            warn_nothing_logged()
        self._stop_watching()
        self._idle_since = time.time()
        self.journal.end(self._end.status, self._end.reason)
        if again:
            self.relays.restart()
        self.relays.wait(self._end.status)

    def _is_empty(self) -> bool:
        if self.info.rank != 0 or self.last_step >= 0:  # A trainer may call only rank 0.
            return False
        return self.history().step is None  # A forked child may have logged.

    def _stop_watching(self) -> None:
        self._has_trained_late = False
        self.clock.stop()
        if self._sampler is not None:
            self._sampler.stop()
        if self._late_hooks is not None:
            self._late_hooks.remove()
        self.finished, self.has_late_reports, self._next_check = True, False, 0.0
        _open_runs.discard(self)
        closers, self.closers, self.observers = self.closers, [], []
        for closer in closers:
            closer()

    def abort(self) -> None:
        """The process is about to exit, without waiting for any tracker."""
        if not self.finished:
            self.journal.append(End("interrupted", "without saving"))

    def leave_to_parent(self) -> None:
        """A forked child may append to the journal. The parent's relays deliver its reports."""
        self.forked = True
        self.relays.leave_to_parent()
        self.relays, self._sampler, self.observers = Relays(self.info.finish_timeout), None, []
        self.journal.leave_to_parent()


def open_run_at(path: Path) -> LiveRun | None:
    """The run that this process is writing in a folder."""
    return next((run for run in list(_open_runs) if run.info.path == path), None)


def _after_fork() -> None:
    while _open_runs:
        _open_runs.pop().leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
