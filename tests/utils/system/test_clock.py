"""Sleep, suspension and changes of the clock are not training time."""

import time

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.utils.system.clock import TrainingClock
from tests.support.processes import after_step, lora

HOUR = 3600


@pytest.mark.parametrize("jump", [8 * HOUR, -HOUR], ids=["asleep", "set back"])
def test_a_jump_of_the_wall_clock_is_excluded(jump, monkeypatch):
    real_time = time.time
    with Reporter() as reporter:
        reporter.log({"loss": 1}, 1)
        monkeypatch.setattr(time, "time", lambda: real_time() + jump)
        reporter.log({"loss": 1, "new": 1}, 2)
    (run,) = find_runs()
    first, second = run.curve("loss").seconds
    assert 0 < first < second + 0.01 < run.summary.seconds + 0.02 < HOUR / 2


@pytest.mark.parametrize(("cpu_seconds", "suspended"), [(0, HOUR), (HOUR, 0)])
def test_a_gap_between_ticks_is_a_suspension_unless_work_was_done(
    cpu_seconds, suspended, monkeypatch
):
    readings = [(0, 0, 0)]
    pauses = []
    monkeypatch.setattr("mlx_report.utils.system.clock._read_clocks", lambda: readings[-1])
    clock = TrainingClock(pauses.append)
    readings.append((HOUR, HOUR, cpu_seconds))
    assert clock.now() == pytest.approx(HOUR - suspended, abs=1)
    clock.stop()
    assert sum(pauses) == pytest.approx(suspended, abs=1)


def test_a_suspension_does_not_use_up_the_time_limit(tiny_args):
    # To the process, an hour under Ctrl-Z is a jump of both clocks with no work done.
    wall = "lambda t=time.time: t() + 3600"
    monotonic = "lambda t=time.monotonic: t() + 3600"
    suspended = after_step(3, f"time.time, time.monotonic = {wall}, {monotonic}")
    lora(*tiny_args, "--max-minutes", "30", setup=suspended)
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.summary.seconds < HOUR / 2
