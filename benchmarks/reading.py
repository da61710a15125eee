"""Reading at scale."""

import contextlib
import io
import json
import random
import resource
import shutil
import sys
import time
from pathlib import Path

from benchmarks.measuring import format_spread, make_report, ratios, run_in_process, run_in_rounds


def write_run(log_dir, reports, numbers=6):
    """Log a run with so many reports, and return its folder."""
    from mlx_report import Reporter

    draw = random.Random(0)
    with Reporter(log_dir=log_dir, system_interval=None) as reporter:
        for step in range(1, reports + 1):
            info = make_report(step) | {"train_loss": 1 + 50 / (step + 20) + draw.random() / 5}
            reporter.log(dict(list(info.items())[: 1 + numbers]))
            if step % 1000 == 0:
                reporter.log({"val_loss": 1 + 50 / (step + 20)}, step)
    return str(reporter.path)


def measure(name):
    """Return a command's seconds, with our imports, and the process's peak memory in MB."""
    began = time.perf_counter()
    if name.endswith(".loads"):
        loads = json.loads if name == "json.loads" else __import__("orjson").loads
        with next(Path("big").rglob("journal-0.jsonl")).open("rb") as file:
            for line in file:
                loads(line)
    else:
        from mlx_report.cli import main

        with contextlib.redirect_stdout(io.StringIO()):
            assert main(name.split()) == 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - began, peak / (1e6 if sys.platform == "darwin" else 1e3)


def show(results, peer):
    """Print each command's time and memory, and its time over the peer's."""
    columns = {name: list(zip(*rows, strict=True)) for name, rows in results.items()}
    for name, (seconds, memory) in columns.items():
        over = format_spread(ratios(seconds, columns[peer][0]), 2)
        print(f"{name}: {format_spread(seconds, 2)} s, {max(memory):.0f} MB; over {peer}: {over}")


def main():
    journal = Path(run_in_process(write_run, "big", 1_000_000), "journal-0.jsonl")
    crashed = shutil.copytree(journal.parent, "crashed") / Path(journal.name)
    with crashed.open("r+b") as file:
        file.truncate(journal.stat().st_size - 50)
    print(f"a million records, {journal.stat().st_size / 1e6:.0f} MB")
    commands = ["orjson.loads", "json.loads", "show big", "show crashed", "html big"]
    show(run_in_rounds(measure, commands, 3), "orjson.loads")
    print(f"the page has {Path('report.html').stat().st_size / 1e6:.2f} MB")

    shutil.rmtree("big")
    run_in_process(write_run, "big", 1_000_000, 3)
    print("a million records of three numbers")
    show(run_in_rounds(measure, ["orjson.loads", "show big"], 5), "orjson.loads")

    for length in (10, 10_000):
        source = Path(run_in_process(write_run, f"one-{length}", length))
        for copy in range(1000):
            shutil.copytree(source, f"of-{length}/runs/{copy}", copy_function=_hard_link)
    print("1,000 finished runs of 10 and of 10,000 records")
    show(run_in_rounds(measure, ["runs of-10", "runs of-10000"], 5), "runs of-10")


def _hard_link(source, target):
    Path(target).hardlink_to(source)
