"""`mlx_report watch`."""

from argparse import Namespace

from mlx_report.cli.arguments import newest_run
from mlx_report.utils.messages import UsageError
from mlx_report.views import watch


def main(args: Namespace) -> int:
    if not 0 < args.interval <= 3600:
        raise UsageError(f"--interval must be above 0 and at most 3600, not {args.interval}")
    watch.watch(newest_run(args.path), args.interval)
    return 0
