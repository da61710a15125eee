"""`mlx_report sync`."""

from argparse import Namespace

from ..core.messages import UsageError
from ..delivery.sync import sync
from ..trackers.registry import resolve
from .paths import newest_run


def main(args: Namespace) -> int:
    if not (trackers := resolve(args.report_to)):
        raise UsageError("--report-to names no tracker")
    code = 0
    for complete, line in sync(newest_run(args.path), trackers, again=args.again):
        print(line)
        code = code if complete else 1
    return code
