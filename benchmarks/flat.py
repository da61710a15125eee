"""A million reports back to back: the cost per call and the memory, early and late."""

import statistics
import threading
import time

import psutil

from benchmarks.measuring import make_report, run_in_process


def measure(kind):
    """Log a million reports. Return the cost of a call and the memory, early and late."""
    from mlx_report import Reporter, Tracker

    class Stuck(Tracker):
        def write(self, record):
            threading.Event().wait()

    tracker = {"journal alone": None, "stuck tracker": Stuck(), "tensorboard": "tensorboard"}[kind]
    readings = []
    costs = [0.0] * 10_000
    with Reporter(tracker, finish_timeout=1) as reporter:
        for step in range(1, 1_000_001):
            info = make_report(step)
            began = time.perf_counter()
            reporter.on_train_loss_report(info)
            costs[step % len(costs)] = time.perf_counter() - began
            if step in (100_000, 1_000_000):
                memory = psutil.Process().memory_info().rss / 1e6
                readings.append(f"{statistics.median(costs) * 1e6:.1f} µs and {memory:.1f} MB")
    return readings


def main():
    for kind in ("journal alone", "stuck tracker", "tensorboard"):
        early, late = run_in_process(measure, kind)
        print(f"{kind}: {early} at 100,000; {late} at 1,000,000")
