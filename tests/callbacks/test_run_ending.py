"""How a run ends: its status at exit, reports after `finish`, and unused reporters."""

import sys
from pathlib import Path

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.runs.follower import JournalFollower
from tests.support import readback
from tests.support.processes import python, run

PROGRAM = """
import sys, threading
from mlx_report import Reporter
def main(code=None):
    global reporter
    reporter = Reporter()
    reporter.log({"loss": 1.0}, 1)
    return code
def catch():
    try: sys.exit(3)
    except SystemExit: pass
"""
EXITS = [
    ("main(); sys.exit(3)", "failed"),
    ("sys.exit(main('no data'))", "failed"),
    ("main(); exit(1)", "failed"),
    ("main()\ntry: sys.exit(3)\nfinally: print()", "failed"),
    ("sys.exit(main(130))", "interrupted"),
    ("sys.exit(main(0))", "finished"),
    ("main(); catch(); raise SystemExit", "finished"),
    ("main()\ntry: sys.exit(3)\nexcept SystemExit: pass", "finished"),
    ("main(); threading.Thread(target=sys.exit, args=[3]).start()", "finished"),
    ("main(); reporter.finish(); reporter.log({'loss': 1}, 2); 1 / 0", "failed"),
    ("main(); reporter.finish(); reporter.log({'test_acc': 1}, 1); 1 / 0", "finished"),
]
if sys.version_info >= (3, 12):
    EXITS.append(("raise SystemExit(main(3))", "failed"))


@pytest.mark.parametrize(("ending", "status"), EXITS)
def test_the_exit_decides_the_status_of_an_open_run(ending, status):
    python(PROGRAM + ending, check=False)
    assert find_runs()[0].status == status


def test_the_exit_code_of_a_module_is_recorded_and_unchanged():
    Path("program.py").write_text(PROGRAM + "sys.exit(main(3))")
    assert run(sys.executable, "-m", "program", check=False).returncode == 3
    assert find_runs()[0].reason == "SystemExit: 3"


@pytest.mark.parametrize(
    ("program", "count"),
    [
        ("with Reporter(): pass", 1),
        ("Reporter().start(step=5)", 1),
        ("Reporter()", 1),
        ("Reporter(wrapped_callback=Reporter()).finish()", 1),
        ("Reporter(); sys.exit(2)", 0),
        ("Reporter(); 1 / 0", 0),
        ("Reporter().log({'sample': 'text'})", 0),
        ("with Reporter() as r:\n os.wait() if os.fork() else (r.log({'a': 1}), os._exit(0))", 0),
    ],
)
def test_a_reporter_that_is_never_called_warns_once(program, count):
    result = python(f"import os\nfrom mlx_report import Reporter\n{program}", check=False)
    assert result.stderr.count("nothing was logged") == count


def test_a_resumed_run_that_has_nothing_left_to_do_does_not_warn(caplog):
    with Reporter() as reporter:
        reporter.log({"loss": 1.0})
    Reporter().start(resume=reporter.path.name).finish()
    assert caplog.text == ""


def test_finishing_after_each_epoch_reads_each_report_a_bounded_number_of_times(monkeypatch):
    entries_read = []
    read_batches = JournalFollower.batches

    def counted_batches(follower):
        for batch in read_batches(follower):
            entries_read.extend(batch)
            yield batch

    monkeypatch.setattr(JournalFollower, "batches", counted_batches)
    reporter = Reporter("tensorboard", system_interval=None)
    for step in range(1, 801):
        reporter.log({"loss": step}, step)
        if step % 20 == 0:
            reporter.finish()
    assert len(entries_read) < 8 * 800
    (stored,) = find_runs()
    assert readback.tensorboard(stored.path) == {"loss": [(step, step) for step in range(1, 801)]}
    assert stored.summary.train_loss == 800
    assert stored.status == "finished"


def test_a_resume_after_late_reports_still_rolls_tensorboard_back():
    reporter = Reporter("tensorboard")
    for step in (1, 2, 3):
        reporter.log({"loss": step}, step)
        reporter.finish()
    with reporter.start(resume=reporter.path.name, step=1):
        reporter.log({"loss": 9}, 2)
    assert readback.tensorboard(reporter.path) == {"loss": [(1, 1), (2, 9)]}
