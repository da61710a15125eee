"""The relays of a live run, one for each tracker."""

import dataclasses
import os
import sys
import time

from mlx_report.core.messages import describe, tell
from mlx_report.core.status import Status
from mlx_report.delivery.companion.client import Companion, Order
from mlx_report.delivery.receipts import read_receipt, receipt_path
from mlx_report.delivery.relay import Relay
from mlx_report.store.record import RunInfo
from mlx_report.trackers.protocol import Tracker
from mlx_report.trackers.registry import free_name

Feed = tuple[str, Tracker, RunInfo]

_START_SECONDS = (5.0, 15.0)  # the least and the most that starting waits for trackers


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
                tell(f"the companion process cannot start ({describe(error)}){lost}")

    def start(self, feeds: list[Feed]) -> list[Relay]:
        """A relay for each tracker that has none."""
        started = []
        for name, tracker, info in feeds:
            if self._is_fed(name, tracker) or (info.rank and not getattr(tracker, "all_ranks", 0)):
                continue
            name = free_name(name, self._relays)
            try:
                self._relays[name] = Relay(name, tracker, info)
            except RuntimeError as error:  # No thread can start while Python shuts down.
                tell(f"{name} cannot start ({describe(error)}). The journal has every report")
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
