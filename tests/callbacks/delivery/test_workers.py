"""Sync workers, with trackers that are slow or broken."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest

from mlx_report import Reporter, find_runs
from tests.support.runs import Recording


@pytest.fixture
def clock(monkeypatch):
    """Give the workers a clock that moves only when a test moves it."""
    clock = SimpleNamespace(now=1.0, sleep=time.sleep)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("mlx_report.callbacks.delivery.workers.time", clock)
    monkeypatch.setattr(
        "mlx_report.callbacks.delivery.workers.SyncWorker.wait_started", lambda *_: None
    )
    return clock


@pytest.mark.parametrize("method", ["start", "write", "flush", "finish"])
@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_a_broken_tracker_gets_one_warning_and_harms_nothing(method, fault, caplog, clock):
    release = threading.Event()

    def misbehave(*arguments):
        if fault != "hangs":
            raise SystemExit(1) if fault == "exits" else RuntimeError("no")
        while not release.wait(0.01):
            clock.now += 100

    broken = type("Broken", (Recording,), {method: misbehave})()
    healthy = Recording()
    with Reporter([broken, healthy]) as reporter:
        reporter.chain_link.run.sync_workers._workers["Recording"].check_stuck = lambda since=0: (
            False
        )
        for step in range(3):
            reporter.log({"loss": step}, step)
            reporter.flush()
    release.set()
    assert len(healthy.records) == 3
    assert healthy.statuses == ["finished"]
    assert find_runs()[0].status == "finished"
    assert caplog.text.count("Broken") == 1


def test_a_slow_tracker_is_waited_for_while_it_makes_progress(clock):
    class Slow(Recording):
        def write(self, record):
            clock.now += 20
            time.sleep(0.06)  # so that the waiting thread gets to look at the clock
            super().write(record)

    slow = Slow()
    with Reporter(slow, finish_timeout=30) as reporter:
        for step in range(10):
            reporter.log({"loss": step}, step)
    assert len(slow.records) == 10


def test_a_tracker_is_waited_for_while_its_sdk_is_being_imported(clock, monkeypatch, caplog):
    class Importing(Recording):
        def start(self, info):
            for number in range(10):
                monkeypatch.setitem(sys.modules, f"part_{number}_of_an_sdk", sys)
                clock.now += 20
                time.sleep(0.06)

    importing = Importing()
    with Reporter(importing, finish_timeout=30) as reporter:
        reporter.log({"loss": 1})
    assert len(importing.records) == 1
    assert "no progress" not in caplog.text


def test_records_arrive_without_a_flush_and_all_on_one_other_thread():
    threads = set()
    arrived = threading.Event()

    class ThreadRecording(Recording):
        def start(self, info):
            threads.add(threading.current_thread())

        finish = start

        def write(self, record):
            self.start(record)
            arrived.set()

    with Reporter(ThreadRecording()) as reporter:
        reporter.log({"loss": 1})
        assert arrived.wait(300)
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_sync_is_not_advised_for_a_tracker_that_has_no_name(caplog):
    lower_case = type("homemade", (Recording,), {"write": lambda *_: 1 / 0})
    with Reporter(lower_case()) as reporter:
        reporter.log({"loss": 1})
    assert "homemade failed" in caplog.text
    assert "mlx_report sync" not in caplog.text
