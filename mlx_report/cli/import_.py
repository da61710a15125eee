"""`mlx_report import`."""

import sys
from argparse import Namespace
from pathlib import Path

from mlx_report.runs.importers.importing import read_runs
from mlx_report.runs.importers.storing import store_runs
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.wording import format_summary


def main(args: Namespace) -> int:
    """Store the trainings in another program's log as runs, and print a line for each."""
    if args.log == "-":
        source = "standard input"
        default_name = "imported"
        runs = read_runs(sys.stdin.buffer, source)
    else:
        source = args.log
        default_name = _infer_name(Path(source))
        runs = read_runs(Path(source), source)
    for run, note in store_runs(runs, source, args.name or default_name, Path(args.log_dir)):
        details = [run.status, *format_summary(run.summary)[:2]]
        if note:
            details.append(note)
        print(escape_unprintable(f"{run.path}: {', '.join(details)}"))
    return 0


def _infer_name(log: Path) -> str:
    """Name a run after its log file or, if all such logs have one name, after the log's folder."""
    if log.name == "trainer_state.json" or "tfevents" in log.name:
        return log.resolve().parent.name
    return log.resolve().stem
