"""`mlx_report export`."""

import io
import sys
from argparse import Namespace

from mlx_report.cli.arguments import load_runs, resolve_output_file, select_newest_run
from mlx_report.utils.files import atomic_file
from mlx_report.utils.messages import UsageError, warn
from mlx_report.views.tables import tabulate_runs, tabulate_steps, write_table


def main(args: Namespace) -> int:
    """Write a table of steps, or of runs, as CSV or JSON Lines."""
    runs = load_runs([args.path])
    if len(runs) > 1 and not (args.all or args.runs):
        newest = select_newest_run(runs)
        warn(
            f"exporting only the newest of {len(runs)} runs, {newest.path}. Use --all to export "
            "them all"
        )
        runs = [newest]
    if args.runs and (args.system or args.rank is not None):
        raise UsageError(
            "--runs cannot be combined with --system or --rank, because it writes one row per run"
        )
    if args.runs:
        table = tabulate_runs(runs)
    else:
        table = tabulate_steps(runs, args.rank, system=args.system, named=args.all)
    file_format = args.format or ("jsonl" if str(args.output).endswith(".jsonl") else "csv")
    if args.output in (None, "-", "/dev/stdout"):
        write_table(table, sys.stdout, file_format)
        return 0
    with atomic_file(resolve_output_file(args.output)) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        write_table(table, text, file_format)
        text.detach()
    return 0
