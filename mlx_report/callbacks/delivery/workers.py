"""Sync workers: threads that each follow a run's journal and send its records to one tracker.

- The tracker gets each record once, in journal order.
- A slow or stuck tracker costs no memory and loses no data, because its queue is the journal.
- A tracker that raises or hangs gets one warning. It affects neither training nor other trackers.
"""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mlx_report.callbacks.delivery.companion.client import Companion, CompanionTask
from mlx_report.callbacks.delivery.offsets import (
    SyncOffset,
    compute_labels_checksum,
    configure_destination,
    format_sync_advice,
    get_offset_path,
    read_sync_offset,
    write_sync_offset,
)
from mlx_report.callbacks.delivery.tracker_summary import Summarizer
from mlx_report.integrations.trackers.protocol import RecordsLost, Tracker
from mlx_report.integrations.trackers.registry import make_unique_name
from mlx_report.integrations.trackers.sdk_helpers import sync_worker_thread
from mlx_report.runs.layout import get_journal_path, read_header
from mlx_report.runs.media.sdk_objects import SdkObject
from mlx_report.runs.records import Record, RecordReader, RunInfo, find_offset_after
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.system.exit import wait_for_idle_at_exit
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

# Batches are several times cheaper than single records, for which the SDK's code is not in cache.
BATCH_SECONDS = 1.0
# Between records. Unless a worker releases the GIL, the training thread waits 5 ms for it.
_PAUSE_SECONDS = 0.0005
# The bounds on how long the start of a run waits for its trackers.
_MIN_START_SECONDS = 5.0
_MAX_START_SECONDS = 15.0
# For each tracker. Past this, it gets the journal's copies, so a stuck one costs no more memory.
_MAX_WAITING_OBJECTS = 1000

# Objects of a tracker's SDK that wait for their record, by their key and its step and time.
WaitingObjects = dict[tuple[str, int, float], Any]


class TrackerFeed(NamedTuple):
    """A tracker, with its name and the run to send to it."""

    name: str
    tracker: Tracker
    info: RunInfo


class SyncWorker:
    """A thread that sends one rank's journal to one tracker. It starts on construction.

    Args:
        name: The tracker's name, for warnings and for its sync offset.
        tracker: The tracker. Its methods are called on the worker's thread.
        info: The run and the rank.
        again: Send everything, and not only what the tracker lacks.
        summarizer: Computes the run's summary. The workers of one run may share it.
        sdk_objects: Where the training thread leaves objects of this tracker's SDK.

    Attributes:
        sent_count: The number of records that the tracker has accepted from this worker.
        is_complete: The worker has ended, and no call to the tracker failed.
    """

    def __init__(
        self,
        name: str,
        tracker: Tracker,
        info: RunInfo,
        *,
        again: bool = False,
        summarizer: Summarizer | None = None,
        sdk_objects: WaitingObjects | None = None,
    ) -> None:
        self.name = name
        self.tracker = tracker
        self.info = info
        self.sent_count = 0
        self.is_complete = False
        self._summarizer = summarizer or Summarizer()
        self._sdk_objects = {} if sdk_objects is None else sdk_objects
        self._sends_everything = again or getattr(tracker, "starts_afresh", False)
        self._offset_path: Path | None = None
        self._sync_offset = SyncOffset()

        self._wake = threading.Event()
        self._state_changed = threading.Condition()
        self._last_request = 0  # Requests are numbered from 1.
        self._last_served = -1  # 0 once the tracker has started
        self._requested_at = time.monotonic()
        self._final_status: Status | None = None
        self._is_sdk_closing = False

        self._call_started_at: float | None = None  # of the tracker call in progress
        self._stuck_call_started_at: float | None = None
        self._module_count = len(sys.modules)
        self._imported_at = 0.0
        self._has_failed = False
        self._has_warned = False
        self._has_ended = False

        self._thread = threading.Thread(target=self._run, name=f"mlx-report {name}", daemon=True)
        self._thread.start()
        wait_for_idle_at_exit(self._thread)

    @property
    def is_offline(self) -> bool:
        """Whether the tracker writes to its local files, and not to its server."""
        return bool(getattr(self.tracker, "is_offline", False))

    def wait_started(self, deadline: float) -> None:
        """Wait until the tracker has started, or `time.monotonic()` reaches `deadline`."""
        with self._state_changed:
            self._state_changed.wait_for(self._is_idle, deadline - time.monotonic())

    def request(self, status: Status | None = None) -> None:
        """Ask the worker to flush or, given a status, to finish. Then call `wait`."""
        with self._state_changed:
            self._final_status = self._final_status or status
            self._last_request += 1
            self._requested_at = time.monotonic()
        self._wake.set()

    def wait(self) -> None:
        """Wait until the latest request is served, for as long as the tracker makes progress."""
        with self._state_changed:
            while not self._state_changed.wait_for(self._is_idle, 0.05):
                if self.check_stuck(since=self._requested_at):
                    return
        if self._has_ended:
            self._thread.join()

    def _catch_up(self) -> None:
        """Wait until the tracker has every record and the summary, before the user closes its run.

        This does nothing on the worker's own thread, or once the worker has ended.
        """
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            with self._state_changed:  # The worker must see the flag together with the request.
                self._is_sdk_closing = True
                self.request()
            self.wait()

    def check_stuck(self, since: float = 0.0) -> bool:
        """Return whether a call to the tracker has outlasted the time limit, and warn once if so.

        Args:
            since: Time before this `time.monotonic()` does not count toward the limit.
        """
        started_at = self._call_started_at
        if started_at is None:
            return False
        limit = self.info.finish_timeout + getattr(self.tracker, "upload_seconds", 0)
        last_progress = max(started_at, since, self._poll_last_import_time())
        if started_at != self._stuck_call_started_at and time.monotonic() - last_progress > limit:
            self._stuck_call_started_at = started_at
            self._warn_once(f"has made no progress for {limit:g} s")
        return started_at == self._stuck_call_started_at

    def _poll_last_import_time(self) -> float:
        """Return when a new module was last noticed while the tracker was starting.

        On a busy machine, importing an SDK can outlast the time limit, and yet it is progress.
        """
        is_starting = self._last_served < 0
        if is_starting and len(sys.modules) != self._module_count:
            self._imported_at = time.monotonic()
            self._module_count = len(sys.modules)
        return self._imported_at

    def _is_idle(self) -> bool:
        """Return whether the worker has ended, or has started and served every request."""
        return self._has_ended or self._last_served == self._last_request

    def _run(self) -> None:
        """Start the tracker, send it records until the finish is requested, and finish it."""
        sync_worker_thread.catch_up = self._catch_up
        try:
            if self._try_call(self._open_offset) and self._try_call(self.tracker.start, self.info):
                self._prepare_resend()
                reader = RecordReader(self.info.path, self.info.rank, self._find_start_offset())
                status = self._send_until_finish(reader)
                self._try_call(self.tracker.finish, status)
                self._advance_offset(reader)
            self.is_complete = not self._has_failed
        except OSError as error:
            self._warn_once(f"cannot receive this run ({describe_error(error)})")
        finally:
            self._update_offset(open=False)
            with self._state_changed:
                self._has_ended = True
                self._state_changed.notify_all()

    def _open_offset(self) -> None:
        """Configure the tracker, read its sync offset, and mark that as in use."""
        self._offset_path, destination = configure_destination(self.name, self.tracker, self.info)
        if self._offset_path is not None and not self._sends_everything:
            self._sync_offset = read_sync_offset(self._offset_path)
        # The destination is stored now, so that a `sync` after a failure goes to the same one.
        self._update_offset(open=True, store=destination)

    def _prepare_resend(self) -> None:
        """Tell the tracker if it is about to get records that it may already have."""
        may_repeat = self._sends_everything or self._sync_offset.has_gap
        if may_repeat and hasattr(self.tracker, "refill"):
            self._try_call(self.tracker.refill)

    def _find_start_offset(self) -> int:
        """Return the position in the journal of the first record that the tracker lacks."""
        offset = self._sync_offset.offset
        if self._sync_offset.offline and not self.is_offline:
            offset = 0  # The earlier records never reached the server.
        if self._sends_everything:
            return offset
        last_record = getattr(self.tracker, "last_record", None)  # the last on the server
        if last_record is None:
            return offset
        return find_offset_after(
            get_journal_path(self.info.path, self.info.rank), offset, *last_record
        )

    def _advance_offset(self, reader: RecordReader) -> None:
        """Store that the tracker has all that was read, unless a call to it has failed."""
        if not self._has_failed:
            self._update_offset(
                offset=reader.follower.offset,
                labels=compute_labels_checksum(self.info),
                offline=self.is_offline,
                has_gap=False,
            )

    def _update_offset(self, **changes: Any) -> None:
        """Change fields of the sync offset, and write it."""
        self._sync_offset = msgspec.structs.replace(self._sync_offset, **changes)
        if self._offset_path is not None:
            write_sync_offset(self._offset_path, self._sync_offset)

    def _send_until_finish(self, reader: RecordReader) -> Status:
        """Send new records in batches until the finish is requested, and return its status."""
        wants_system_metrics = getattr(self.tracker, "system_samples", False)
        request = 0
        while True:
            with self._state_changed:
                self._last_served = request
                self._state_changed.notify_all()
            self._wake.wait(BATCH_SECONDS)
            self._wake.clear()
            with self._state_changed:
                request = self._last_request
                status = self._final_status
                is_ending = status is not None or self._is_sdk_closing
                self._is_sdk_closing = False
            sent_before = self.sent_count
            self._send_new_settings()
            for record in reader.read():
                if wants_system_metrics or record.axis == "iteration":
                    if self._try_call(self.tracker.write, self._add_sdk_objects(record)):
                        self.sent_count += 1
                    if self._last_request == self._last_served:  # Nobody waits: training is on.
                        time.sleep(_PAUSE_SECONDS)
            if self.sent_count > sent_before or request > self._last_served:
                self._try_call(self.tracker.flush)
                if getattr(self.tracker, "flush_is_durable", False):
                    self._advance_offset(reader)
            if is_ending and hasattr(self.tracker, "write_summary"):
                self._try_call(self._write_summary, status or "running")
            if status is not None:
                reader.follower.warn_about_damage()
                return status

    def _send_new_settings(self) -> None:
        """Send the settings that the run has gained since the tracker started, as a trainer's."""
        if not hasattr(self.tracker, "update_config"):
            return
        try:
            config = read_header(self.info.path).config
        except UsageError:  # The journal has warned about its folder already.
            return
        settings = {key: value for key, value in config.items() if key not in self.info.config}
        if settings:
            self.info = dataclasses.replace(self.info, config=self.info.config | settings)
            self._try_call(self.tracker.update_config, settings)

    def _add_sdk_objects(self, record: Record) -> Record:
        """Give a record the objects of the tracker's SDK that were logged in it."""
        for key in record.media:
            original = self._sdk_objects.pop((key, record.step, record.time), None)
            if original is not None:
                record.sdk_objects[key] = original
        return record

    def _write_summary(self, status: Status) -> None:
        tracker: Any = self.tracker
        tracker.write_summary(self._summarizer.summarize(self.info.path, status))

    def _try_call(self, method: Callable[..., object], *arguments: Any) -> bool:
        """Call into the tracker, and return whether that succeeded. An error becomes a warning."""
        self._call_started_at = time.monotonic()
        try:
            method(*arguments)
        except BaseException as error:  # SDKs call sys.exit, too.
            self._has_failed = True
            has_lost_records = method == self.tracker.write or isinstance(error, RecordsLost)
            if has_lost_records and not self._sync_offset.has_gap:
                self._update_offset(has_gap=True)
            self._warn_once(f"failed ({Masker().mask_text(describe_error(error))})")
            return False
        finally:
            self._call_started_at = None
        return True

    def _warn_once(self, problem: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        warn(f"{self.name} {problem}. {format_sync_advice(self.info.path, [self.name])}")


class SyncWorkerPool:
    """A run's sync workers and its companion process, which are started and awaited together."""

    def __init__(self, finish_timeout: float) -> None:
        self._finish_timeout = finish_timeout
        self._workers: dict[str, SyncWorker] = {}
        self._summarizer = Summarizer()
        self._sdk_objects: dict[str, WaitingObjects] = {}  # by tracker
        self._warned_keys: set[str] = set()
        self._companion: Companion | None = None
        self._companion_feeds: list[TrackerFeed] = []

    def start(self, feeds: list[TrackerFeed]) -> list[SyncWorker]:
        """Start a worker for each tracker that is not yet being fed, and return the new workers."""
        started = []
        for name, tracker, info in feeds:
            if self._is_already_fed(name, tracker):
                continue
            if info.rank != 0 and not getattr(tracker, "all_ranks", False):
                continue
            unique_name = make_unique_name(name, self._workers)
            try:
                self._workers[unique_name] = SyncWorker(
                    unique_name,
                    tracker,
                    info,
                    summarizer=self._summarizer,
                    sdk_objects=self._sdk_objects.setdefault(unique_name, {}),
                )
            except RuntimeError as error:  # No thread can start while Python shuts down.
                advice = format_sync_advice(info.path, [unique_name])
                warn(f"{unique_name} cannot start ({describe_error(error)}). {advice}")
            else:
                started.append(self._workers[unique_name])
        return started

    def start_and_wait(self, feeds: list[TrackerFeed]) -> None:
        """Start workers, and wait a bounded time for their SDKs, which the program may use next."""
        timeout = min(max(self._finish_timeout, _MIN_START_SECONDS), _MAX_START_SECONDS)
        deadline = time.monotonic() + timeout
        for worker in self.start(feeds):
            worker.wait_started(deadline)

    def start_companion(
        self, info: RunInfo, feeds: list[TrackerFeed], notify: list[str], *, for_page: bool
    ) -> None:
        """Start the companion process on rank 0, if it has trackers, targets or a page to serve.

        Trackers that it cannot take are left for a later call of `start`.
        """
        if info.rank != 0 or self._companion is not None:
            return
        self._companion_feeds = [feed for feed in feeds if not _needs_this_process(feed.tracker)]
        names = [feed.name for feed in self._companion_feeds]
        if not (names or notify or for_page):
            return
        try:
            info = dataclasses.replace(info, trainer=os.getpid())
            task = CompanionTask(info=info, trackers=names, notify=notify, argv=sys.argv)
            self._companion = Companion(task)
        except (OSError, RuntimeError, TypeError) as error:
            self._companion_feeds = []
            consequence = ", so no notifications will be sent" if notify else ""
            warn(f"the companion process cannot start ({describe_error(error)}){consequence}")

    def hand_over(self, sdk_object: SdkObject, key: str, step: int, report_time: float) -> None:
        """Keep an SDK's object for its tracker, until that reads the report from the journal.

        If the tracker cannot get it, and the journal has no copy of its contents, warn once.
        """
        name = sdk_object.tracker
        waiting = self._sdk_objects.get(name)
        if waiting is not None and len(waiting) < _MAX_WAITING_OBJECTS:
            waiting[key, step, report_time] = sdk_object.original
        elif not sdk_object.has_contents and key not in self._warned_keys:
            self._warned_keys.add(key)
            cause = "is not connected to this process" if waiting is None else "is far behind"
            warn(f"cannot log {key[:80]!r}: only {name} supports this object, and it {cause}")

    def _is_already_fed(self, name: str, tracker: Tracker) -> bool:
        """Return whether a worker or the companion has this tracker, or one of the same name."""
        # A tracker that was passed as an object is named after its class, which others may share.
        if name != type(tracker).__name__:
            companion_names = [feed.name for feed in self._companion_feeds]
            if name in self._workers or name in companion_names:
                return True
        return any(worker.tracker is tracker for worker in self._workers.values())

    def restart(self) -> None:
        """Reopen the trackers that received the whole run, for reports made after its finish."""
        completed = [
            TrackerFeed(worker.name, worker.tracker, worker.info)
            for worker in self._workers.values()
            if worker.is_complete
        ]
        completed_by_companion = [
            feed
            for feed in self._companion_feeds
            if read_sync_offset(get_offset_path(feed.info.path, feed.name, 0)).offset
        ]
        for feed in completed:
            if hasattr(feed.tracker, "keep_records"):
                feed.tracker.keep_records()
        self._workers = {}
        self._companion = None
        self._companion_feeds = []
        self.start_and_wait(completed + completed_by_companion)

    def detach_after_fork(self) -> None:
        """Close a forked child's copy of the connection to the companion."""
        if self._companion is not None:
            self._companion.detach_after_fork()

    def warn_if_stuck(self) -> None:
        """Warn once about each tracker whose current call has outlasted the time limit."""
        for worker in list(self._workers.values()):
            worker.check_stuck()

    def wait(self, status: Status | None) -> None:
        """Wait until the trackers have everything and, given a status, have finished."""
        workers: list[SyncWorker | Companion] = list(self._workers.values())
        if self._companion is not None:
            workers.append(self._companion)
        for worker in workers:  # All are asked first, so that their time limits run concurrently.
            worker.request(status)
        for worker in workers:
            worker.wait()


def _needs_this_process(tracker: Tracker) -> bool:
    """Return whether a tracker has to run in the training process, and not in the companion."""
    return bool(getattr(tracker, "needs_this_process", lambda: False)())
