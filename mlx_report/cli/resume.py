"""`mlx_report resume`."""

from argparse import Namespace

from mlx_report.cli import launchers
from mlx_report.cli.arguments import only_run


def main(args: Namespace) -> int:
    return launchers.resume(only_run(args.path), args.flags)
