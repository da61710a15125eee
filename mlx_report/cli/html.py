"""`mlx_report html`."""

from argparse import Namespace

from mlx_report.analysis.monitored_metrics import apply_monitor
from mlx_report.cli.arguments import load_runs, resolve_output_file
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.page import write_page


def main(args: Namespace) -> int:
    """Write the runs' HTML report, and print its path."""
    runs = apply_monitor(load_runs(args.paths), args.monitor, args.mode)
    write_page(runs, resolve_output_file(args.output), share=args.share)
    print(escape_unprintable(args.output))
    return 0
