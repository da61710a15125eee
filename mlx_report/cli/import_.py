"""`mlx_report import`."""

import sys
from argparse import Namespace
from pathlib import Path

from mlx_report.runs.importers.importing import read_runs
from mlx_report.runs.importers.storing import store_runs
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.wording import format_summary


def main(args: Namespace) -> int:
    path = Path(args.log)
    if args.log == "-":
        source, name = "standard input", "imported"
        runs = read_runs(sys.stdin.buffer, source)
    else:
        has_a_stock_name = path.name == "trainer_state.json" or "tfevents" in path.name
        name = path.resolve().parent.name if has_a_stock_name else path.resolve().stem
        source, runs = args.log, read_runs(path, args.log)
    for run, note in store_runs(runs, source, args.name or name, Path(args.log_dir)):
        words = [run.status, *format_summary(run.summary)[:2], *filter(None, [note])]
        print(escape_unprintable(f"{run.path}: {', '.join(words)}"))
    return 0
