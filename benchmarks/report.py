"""One report on the calling thread, in µs: seven scalars, 3 ms apart."""

import os
import statistics
import time

from .measuring import ALL, in_rounds, ratios, report_at, spread

CALLS = 1200


def ours():
    from mlx_report import Reporter

    reporter = Reporter(ALL, companion=True).start()
    reporter.flush()  # The SDKs have loaded.
    return reporter.on_train_loss_report


def ours_on_threads():
    from mlx_report import Reporter

    return Reporter(ALL).start().on_train_loss_report


def mlx_lm_chain():
    from mlx_lm.tuner.callbacks import get_reporting_callbacks

    return get_reporting_callbacks("wandb,swanlab", "bench", "adapters", {}).on_train_loss_report


def tensorboardx():
    from tensorboardX import SummaryWriter

    writer = SummaryWriter("events")
    return lambda info: [writer.add_scalar(k, v, info["iteration"]) for k, v in info.items()]


def trackio():
    os.environ["TRACKIO_DIR"] = "trackio"
    import trackio

    trackio.init(project="bench", embed=False)
    return lambda info: trackio.log(info, step=info["iteration"])


def floor():
    from mlx_report.runs.events import Report, encode

    line = encode(Report(1, time.time(), report_at(1000)))
    descriptor = os.open("floor.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    return lambda info: os.write(descriptor, line)


def measure(name):
    report, costs = globals()[name](), []
    cpu = time.process_time()
    for step in range(CALLS):
        info = report_at(step)
        time.sleep(0.003)
        began = time.perf_counter()
        report(info)
        costs.append((time.perf_counter() - began) * 1e6)
    cpu = (time.process_time() - cpu) / CALLS * 1e6  # of all threads, and the pause's own
    return statistics.median(costs[50:]), statistics.mean(costs[50:]), cpu


def main():
    names = ["ours", "ours_on_threads", "mlx_lm_chain", "tensorboardx", "trackio", "floor"]
    results = {
        name: list(zip(*rows, strict=True)) for name, rows in in_rounds(measure, names, 3).items()
    }
    for name, (medians, means, cpu) in results.items():
        by_median, by_mean = map(ratios, (medians, means), results["ours"][:2])
        print(f"{name}: median {spread(medians)}, mean {spread(means)}, CPU {spread(cpu)}")
        print(f"    over ours: median {spread(by_median, 2)}, mean {spread(by_mean, 2)}")
