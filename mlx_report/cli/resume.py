"""`mlx_report resume`."""

from argparse import Namespace

from mlx_report.cli import launchers
from mlx_report.cli.arguments import load_single_run


def main(args: Namespace) -> int:
    """Continue a run with its stored settings."""
    return launchers.resume(load_single_run(args.path), args.flags)
