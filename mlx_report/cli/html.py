"""`mlx_report html`."""

from argparse import Namespace

from mlx_report.analysis.monitored_metrics import apply_monitor
from mlx_report.cli.arguments import output_file, runs_at
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.page import write_page


def main(args: Namespace) -> int:
    write_page(
        apply_monitor(runs_at(args.paths), args.monitor, args.mode),
        output_file(args.output),
        share=args.share,
    )
    print(escape_unprintable(args.output))
    return 0
