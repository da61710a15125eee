import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_report import Reporter, find_runs
from tests.support import readback
from tests.support.processes import python
from tests.support.runs import Recording


def test_several_threads_start_one_run_and_lose_nothing():
    tracker = Recording()
    ready = threading.Barrier(8)
    reporter = Reporter(tracker)

    def work(worker):
        ready.wait()
        for step in range(500):
            reporter.log({f"w{worker}": step}, step)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    reporter.finish()
    (run,) = find_runs()
    assert [run.series(f"w{n}")[1].tolist() for n in range(8)] == [list(range(500))] * 8
    assert len(tracker.records) == 4000


@pytest.mark.slow
def test_a_forked_child_can_log_but_cannot_end_the_run():
    python("""
        import os
        from mlx_report import Reporter, find_runs
        with Reporter("tensorboard,wandb,swanlab") as reporter:
            reporter.log({"parent": 1}, 1)
            reporter.flush()
            if not os.fork():
                reporter.log({"child": 2}, 2)
                reporter.flush()
                sys.exit()
            assert os.wait()[1] == 0 and find_runs()[0].status == "running"
            reporter.log({"parent": 3}, 3)
    """)
    (run,) = find_runs()
    assert readback.journal(run) == {"parent": [(1, 1), (3, 3)], "child": [(2, 2)]}
    readback.assert_trackers_match(run, ".")


def test_a_surviving_child_does_not_keep_a_dead_run_alive():
    code = """
        import os, time
        from mlx_report import Reporter, find_runs
        Reporter().log({"a": 1})
        if os.fork():
            os.kill(os.getpid(), 9)
        deadline = time.monotonic() + 60  # The parent's threads die one by one.
        while find_runs()[0].status == "running" and time.monotonic() < deadline:
            time.sleep(0.01)
        print(find_runs()[0].status)
    """
    assert python(code, check=False).stdout == "crashed\n"


def test_reports_after_finish_and_at_exit_are_kept_with_one_message():
    result = python("""
        import atexit
        from mlx_report import Reporter
        reporter = Reporter("tensorboard")
        atexit.register(lambda: [reporter.log({"a": step}, step) for step in (2, 3)])
        reporter.log({"a": 1}, 1)
    """)
    (run,) = find_runs()
    assert (run.status, run.series("a")[1].tolist(), run.summary.step) == ("finished", [1, 2, 3], 3)
    assert result.stderr.count("after finish()") == 1


@pytest.mark.slow
def test_a_tracker_that_is_busy_in_c_does_not_crash_the_exit():
    result = python(
        """
        import hashlib, threading
        from mlx_report import Reporter, Tracker
        from mlx_report.utils.system import exit as exit_hooks
        exit_hooks._SETTLING_SECONDS = 999  # The exit must come of the thread's being still.
        class Busy(Tracker):
            def finish(self, status):
                hashlib.pbkdf2_hmac("sha512", b"", b"", 2_000_000)  # one long call into OpenSSL
                print("settled", flush=True)
                threading.Event().wait()
        Reporter(Busy(), finish_timeout=0.1).start().finish()
    """,
        check=False,
    )
    assert (result.returncode, result.stdout) == (0, "settled\n")


def test_two_runs_started_together_in_one_folder():
    with Reporter("tensorboard,wandb") as first, Reporter("tensorboard,wandb") as second:
        first.log({"a": 1}, 1)
        second.log({"a": 2}, 1)
    assert [readback.tensorboard(run.path) for run in find_runs()] == [
        {"a": [(1, n)]} for n in (1, 2)
    ]
    assert readback.wandb(".") == {"a": [(1, 1), (1, 2)]}


@pytest.mark.slow
def test_200_runs_leak_no_thread_descriptor_or_hook():
    result = python("""
        import json, threading, psutil
        from mlx_report import Reporter
        for number in range(201):
            with Reporter("tensorboard") as reporter:
                reporter.log({"a": number})
            if number in (0, 200):
                print(json.dumps([threading.active_count(), psutil.Process().num_fds()]))
        assert sys.excepthook is sys.__excepthook__
    """)
    first, last = map(json.loads, result.stdout.splitlines())
    assert (last, len(find_runs())) == (first, 201)


@pytest.mark.slow
def test_a_notebook_cell_run_twice_without_finishing():
    result = python("""
        from mlx_report import Reporter
        for value in (1, 2):
            reporter = Reporter("wandb,swanlab")
            reporter.log({"a": value}, 1)
    """)
    assert [run.status for run in find_runs()] == ["finished"] * 2
    assert readback.wandb(".") == readback.swanlab(".") == {"a": [(1, 1), (1, 2)]}
    assert "mlx-report" not in result.stderr


def test_a_finished_reporter_can_start_a_new_run():
    reporter = Reporter("tensorboard")
    for value in (1, 2):
        with reporter:
            reporter.log({"a": value}, 1)
    assert [readback.tensorboard(run.path) for run in find_runs()] == [
        {"a": [(1, n)]} for n in (1, 2)
    ]
