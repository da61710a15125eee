"""`mlx_report ship`."""

import signal
import sys
from argparse import Namespace

from mlx_report.api.ship import ship
from mlx_report.cli.arguments import keywords, print_result


def main(args: Namespace) -> int:
    """Exits with 1 if the adapter has no gain, or the files keep too little of it."""
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:  # An exit, unlike the signal, removes the draft.
        result = ship(**keywords(args))
    finally:
        signal.signal(signal.SIGTERM, usual)
    print_result(result, args.json)
    return int(result.outcome in ("no_gain", "falls_short"))
