"""`mlx_report watch`."""

from argparse import Namespace

from mlx_report.cli.arguments import load_newest_run
from mlx_report.utils.messages import UsageError
from mlx_report.views import watch


def main(args: Namespace) -> int:
    """Follow the newest run under a path until it ends."""
    if not 0 < args.interval <= 3600:
        raise UsageError(f"--interval must be greater than 0 and at most 3600, not {args.interval}")
    watch.watch(load_newest_run(args.path), args.interval)
    return 0
