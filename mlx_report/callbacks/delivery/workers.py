"""The relays of a live run, one for each tracker.

A thread that follows the journal and feeds one tracker.

- The tracker gets each record once, in journal order.
- One that is slow or stuck costs no memory and no data, because its queue is the journal.
- One that raises or hangs is named once. It touches neither the training nor other trackers.
"""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.callbacks.delivery.companion.client import Companion, Order
from mlx_report.callbacks.delivery.offsets import (
    Receipt,
    labels_checksum,
    read_receipt,
    receipt_for,
    receipt_path,
    sync_command,
    write_receipt,
)
from mlx_report.integrations.trackers.protocol import RecordsLost, Tracker
from mlx_report.integrations.trackers.registry import is_registered, make_unique_name
from mlx_report.integrations.trackers.sdk_helpers import sync_worker_thread
from mlx_report.runs.layout import journal_path
from mlx_report.runs.records import RecordReader, RunInfo, find_offset_after
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.system.exit import wait_for_idle_at_exit
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

# Batches are several times cheaper than single records, whose SDK code has gone cold.
BATCH_SECONDS = 1.0
# Between records. Unless the relay lets go of the GIL, the training thread waits 5 ms for it.
_PAUSE_SECONDS = 0.0005
Feed = tuple[str, Tracker, RunInfo]

_START_SECONDS = (5.0, 15.0)  # the least and the most that starting waits for trackers


class Relay:
    """A cursor on one rank's journal, with the thread that hands its records to one tracker."""

    def __init__(self, name: str, tracker: Tracker, info: RunInfo, *, again: bool = False) -> None:
        """Start delivering what the tracker lacks or, with `again`, everything."""
        self.name, self.tracker = name, tracker
        self.delivered = 0
        self.complete = False
        self.info = info
        self._receipt_path: Path | None = None
        self._afresh = again or getattr(tracker, "starts_afresh", False)
        self._receipt = Receipt()
        self._wake = threading.Event()
        self._changed = threading.Condition()
        self._requested = 0
        self._served = -1  # 0 once started, then the number of the last request served
        self._requested_at = time.monotonic()
        self._status: Status | None = None
        self._busy_since: float | None = None
        self._given_up_on: float | None = None
        self._module_count, self._imported_at = len(sys.modules), 0.0
        self._failed = self._named = self._ended = False
        self._thread = threading.Thread(target=self._run, name=f"mlx-report {name}", daemon=True)
        self._thread.start()
        wait_for_idle_at_exit(self._thread)

    def wait_started(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(self._is_served, deadline - time.monotonic())

    def request(self, status: Status | None = None) -> None:
        """Ask for a flush or, with a status, for the finish. Then call `wait`."""
        with self._changed:
            self._status = self._status or status
            self._requested += 1
            self._requested_at = time.monotonic()
        self._wake.set()

    def wait(self) -> None:
        """Wait for the request as long as the tracker makes progress."""
        with self._changed:
            while not self._changed.wait_for(self._is_served, 0.05):
                if self.is_stuck(since=self._requested_at):
                    return
        if self._ended:
            self._thread.join()

    def _catch_up(self) -> None:
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            self.request()
            self.wait()

    def is_stuck(self, since: float = 0.0) -> bool:
        """Whether one call has lasted past the time limit. If so, say it once."""
        began, limit = self._busy_since, self.info.finish_timeout
        if began is None:
            return False
        since = max(since, self._last_import())
        if began != self._given_up_on and time.monotonic() - max(began, since) > limit:
            self._given_up_on = began
            self._name_once(f"has made no progress for {limit:g} s")
        return began == self._given_up_on

    def _last_import(self) -> float:
        """On a busy machine, importing an SDK can outlast the limit, and yet it is progress."""
        is_starting = self._served < 0
        if is_starting and len(sys.modules) != self._module_count:
            self._module_count, self._imported_at = len(sys.modules), time.monotonic()
        return self._imported_at

    def _is_served(self) -> bool:
        return self._ended or self._served == self._requested

    def _run(self) -> None:
        sync_worker_thread.catch_up = self._catch_up
        try:
            if self._call(self._open_receipt) and self._call(self.tracker.start, self.info):
                self._prepare_refill()
                reader = RecordReader(self.info.path, self.info.rank, self._first_offset())
                status = self._follow(reader)
                self._call(self.tracker.finish, status)
                self._note_delivered(reader)
            self.complete = not self._failed
        except OSError as error:
            self._name_once(f"cannot be fed ({describe_error(error)})")
        finally:
            self._note(open=False)
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _open_receipt(self) -> None:
        self._receipt_path, store = receipt_for(self.name, self.tracker, self.info)
        if self._receipt_path is not None and not self._afresh:
            self._receipt = read_receipt(self._receipt_path)
        # The store is noted now, so that a `sync` after a failure goes to the same one.
        self._note(open=True, store=store)

    def _prepare_refill(self) -> None:
        if (self._afresh or self._receipt.has_gap) and hasattr(self.tracker, "refill"):
            self._call(self.tracker.refill)

    def _first_offset(self) -> int:
        """Start over if earlier records only went offline; skip those that the service has."""
        offset = 0 if self._receipt.offline and not self.is_offline else self._receipt.offset
        last = None if self._afresh else getattr(self.tracker, "last_record", None)
        journal = journal_path(self.info.path, self.info.rank)
        return offset if last is None else find_offset_after(journal, offset, *last)

    @property
    def is_offline(self) -> bool:
        return bool(getattr(self.tracker, "is_offline", False))

    def _note_delivered(self, reader: RecordReader) -> None:
        if not self._failed:
            offset, labels = reader.follower.offset, labels_checksum(self.info)
            self._note(offset=offset, labels=labels, offline=self.is_offline, has_gap=False)

    def _note(self, **changes: Any) -> None:
        self._receipt = msgspec.structs.replace(self._receipt, **changes)
        if self._receipt_path is not None:
            write_receipt(self._receipt_path, self._receipt)

    def _follow(self, reader: RecordReader) -> Status:
        wants_samples = getattr(self.tracker, "system_samples", False)
        requested = 0
        while True:
            with self._changed:
                self._served = requested
                self._changed.notify_all()
            self._wake.wait(BATCH_SECONDS)
            self._wake.clear()
            with self._changed:
                requested, status = self._requested, self._status
            before = self.delivered
            for record in reader.read():
                if wants_samples or record.axis == "iteration":
                    self.delivered += self._call(self.tracker.write, record)
                    if self._requested == self._served:  # Nobody waits, so training goes on.
                        time.sleep(_PAUSE_SECONDS)
            if self.delivered > before or requested > self._served:
                self._call(self.tracker.flush)
                if getattr(self.tracker, "flush_is_durable", False):
                    self._note_delivered(reader)
            if status is not None:
                reader.follower.warn_about_damage()
                return status

    def _call(self, method: Callable[..., object], *arguments: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            method(*arguments)
        except BaseException as error:  # SDKs call sys.exit, too.
            self._failed = True
            is_lost = method == self.tracker.write or isinstance(error, RecordsLost)
            if is_lost and not self._receipt.has_gap:
                self._note(has_gap=True)
            self._name_once(f"failed ({Masker().mask_text(describe_error(error))})")
            return False
        finally:
            self._busy_since = None
        return True

    def _name_once(self, problem: str) -> None:
        if self._named:
            return
        self._named = True
        command = sync_command(self.info.path, [self.name])
        advice = f"; to send them later: {command}" if is_registered(self.name) else ""
        warn(f"{self.name} {problem}. The journal has every report{advice}")


class Relays:
    """Starts relays and waits for them, side by side."""

    def __init__(self, finish_timeout: float) -> None:
        self._finish_timeout = finish_timeout
        self._relays: dict[str, Relay] = {}
        self._companion: Companion | None = None
        self._handed_over: list[Feed] = []  # the companion's

    def add(self, feeds: list[Feed]) -> None:
        """Start relays, and wait a bounded time for their SDKs, which the program may use next."""
        least, most = _START_SECONDS
        deadline = time.monotonic() + min(max(self._finish_timeout, least), most)
        for relay in self.start(feeds):
            relay.wait_started(deadline)

    def hand_over(self, info: RunInfo, feeds: list[Feed], notices: list[str]) -> None:
        """Start a companion for named trackers and notices. `add` takes any that it leaves."""
        if info.rank == 0 and self._companion is None and (feeds or notices):
            self._handed_over = [feed for feed in feeds if not _needs_this_process(feed[1])]
            names = [name for name, _, _ in self._handed_over]
            try:
                if names or notices:
                    info = dataclasses.replace(info, trainer=os.getpid())
                    self._companion = Companion(Order(info, names, notices, sys.argv))
            except (OSError, RuntimeError, TypeError) as error:
                self._handed_over = []
                lost = ", so there will be no notices" if notices else ""
                warn(f"the companion process cannot start ({describe_error(error)}){lost}")

    def start(self, feeds: list[Feed]) -> list[Relay]:
        """A relay for each tracker that has none."""
        started = []
        for name, tracker, info in feeds:
            if self._is_fed(name, tracker) or (info.rank and not getattr(tracker, "all_ranks", 0)):
                continue
            name = make_unique_name(name, self._relays)
            try:
                self._relays[name] = Relay(name, tracker, info)
            except RuntimeError as error:  # No thread can start while Python shuts down.
                warn(f"{name} cannot start ({describe_error(error)}). The journal has every report")
            else:
                started.append(self._relays[name])
        return started

    def _is_fed(self, name: str, tracker: Tracker) -> bool:
        apart = [name for name, _, _ in self._handed_over]
        by_name = name != type(tracker).__name__ and name in [*self._relays, *apart]
        return by_name or any(relay.tracker is tracker for relay in self._relays.values())

    def restart(self) -> None:
        """After a finish, reopen the trackers that took all of the run, for what came since."""
        done = [relay for relay in self._relays.values() if relay.complete]
        apart = [
            f for f in self._handed_over if read_receipt(receipt_path(f[2].path, f[0], 0)).offset
        ]
        for relay in done:
            if hasattr(relay.tracker, "keep_records"):
                relay.tracker.keep_records()
        self._relays, self._companion, self._handed_over = {}, None, []
        self.add([*((relay.name, relay.tracker, relay.info) for relay in done), *apart])

    def leave_to_parent(self) -> None:
        if self._companion is not None:
            self._companion.leave_to_parent()

    def name_the_stuck(self) -> None:
        for relay in list(self._relays.values()):
            relay.is_stuck()

    def wait(self, status: Status | None) -> None:
        """Wait until the trackers have everything and, given a status, have finished."""
        relays: list[Relay | Companion] = [*self._relays.values(), *filter(None, [self._companion])]
        for relay in relays:  # All are asked first, so that their time limits run side by side.
            relay.request(status)
        for relay in relays:
            relay.wait()


def _needs_this_process(tracker: Tracker) -> bool:
    return bool(getattr(tracker, "needs_this_process", lambda: False)())
