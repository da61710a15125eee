"""One report on the calling thread, in µs: seven scalars, 3 ms apart."""

import os
import statistics
import time

from benchmarks.measuring import ALL_TRACKERS, format_spread, make_report, ratios, run_in_rounds

CALLS = 1200


def ours():
    """Return the logging call of a reporter whose SDKs run in a companion process."""
    from mlx_report import Reporter

    reporter = Reporter(ALL_TRACKERS, companion=True).start()
    reporter.flush()  # The SDKs have loaded.
    return reporter.on_train_loss_report


def ours_on_threads():
    """Return the logging call of a reporter whose SDKs run on threads."""
    from mlx_report import Reporter

    return Reporter(ALL_TRACKERS).start().on_train_loss_report


def mlx_lm_chain():
    """Return the logging call of mlx-lm's own W&B and SwanLab callbacks."""
    from mlx_lm.tuner.callbacks import get_reporting_callbacks

    return get_reporting_callbacks("wandb,swanlab", "bench", "adapters", {}).on_train_loss_report


def tensorboardx():
    """Return a logging call that writes with tensorboardX."""
    from tensorboardX import SummaryWriter

    writer = SummaryWriter("events")
    return lambda info: [writer.add_scalar(k, v, info["iteration"]) for k, v in info.items()]


def trackio():
    """Return Trackio's logging call."""
    os.environ["TRACKIO_DIR"] = "trackio"
    import trackio

    trackio.init(project="bench", embed=False)
    return lambda info: trackio.log(info, step=info["iteration"])


def floor():
    """Return the least that a durable log can do: one write of an encoded line."""
    from mlx_report.runs.events import Report, encode

    line = encode(Report(1, time.time(), make_report(1000)))
    descriptor = os.open("floor.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    return lambda info: os.write(descriptor, line)


def measure(name):
    """Return the median, mean and CPU microseconds of the logging call of this name."""
    report = globals()[name]()
    costs = []
    cpu = time.process_time()
    for step in range(CALLS):
        info = make_report(step)
        time.sleep(0.003)
        began = time.perf_counter()
        report(info)
        costs.append((time.perf_counter() - began) * 1e6)
    cpu = (time.process_time() - cpu) / CALLS * 1e6  # of all threads, and the pause's own
    return statistics.median(costs[50:]), statistics.mean(costs[50:]), cpu


def main():
    names = ["ours", "ours_on_threads", "mlx_lm_chain", "tensorboardx", "trackio", "floor"]
    results = {
        name: list(zip(*rows, strict=True))
        for name, rows in run_in_rounds(measure, names, 3).items()
    }
    for name, (medians, means, cpu) in results.items():
        by_median, by_mean = map(ratios, (medians, means), results["ours"][:2])
        print(
            f"{name}: median {format_spread(medians)}, mean {format_spread(means)}, "
            f"CPU {format_spread(cpu)}"
        )
        print(
            f"    over ours: median {format_spread(by_median, 2)}, mean {format_spread(by_mean, 2)}"
        )
