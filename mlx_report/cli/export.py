"""`mlx_report export`."""

import io
import sys
from argparse import Namespace

from mlx_report.cli.arguments import newest_run, output_file, runs_at
from mlx_report.utils.files import atomic_file
from mlx_report.utils.messages import UsageError, warn
from mlx_report.views.tables import tabulate_runs, tabulate_steps, write_table


def main(args: Namespace) -> int:
    runs = runs_at([args.path])
    if runs[1:] and not (args.all or args.runs):
        count, runs = len(runs), [newest_run(args.path)]
        warn(f"this is only the newest of {count} runs, {runs[0].path}. --all exports them all")
    if args.runs and (args.system or args.rank is not None):
        raise UsageError("--runs writes a row for each run, and takes no --system or --rank")
    sheet = (
        tabulate_runs(runs)
        if args.runs
        else tabulate_steps(runs, args.rank, system=args.system, named=args.all)
    )
    file_format = args.format or ("jsonl" if str(args.output).endswith(".jsonl") else "csv")
    if args.output in (None, "-", "/dev/stdout"):
        write_table(sheet, sys.stdout, file_format)
        return 0
    with atomic_file(output_file(args.output)) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        write_table(sheet, text, file_format)
        text.detach()
    return 0
