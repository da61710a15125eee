"""`mlx_report resume`."""

from argparse import Namespace

from . import launchers
from .paths import only_run


def main(args: Namespace) -> int:
    return launchers.resume(only_run(args.path), args.flags)
