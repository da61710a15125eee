"""`watch` of a run that is still going."""

from mlx_report import Reporter, find_runs
from mlx_report.runs.events import Report
from tests.support.processes import Job


def test_watch_prints_the_time_left_and_the_latest_validation():
    with Reporter(config={"iters": 400}) as reporter:
        reporter.log({"val_loss": 0.5}, 0)
        journal = reporter.chain_link.run.journal
        start_time = next(find_runs()[0].records()).time
        for step in (10, 100):  # two seconds a step
            journal.append(
                Report(step, start_time + 2 * step, {"train_loss": 1.0, "val_loss": step})
            )
        job = Job("mlx_report.cli", ["watch", "--interval", "0.1"])
        job.wait_for("left")
    output = job.wait().output
    assert "about 10m 00s left" in output
    assert "validation loss 100 at step 100 (best 0.5)" in output
