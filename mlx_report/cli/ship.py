"""`mlx_report ship`."""

import signal
import sys
from argparse import Namespace

from mlx_report.api.ship import ship
from mlx_report.cli.arguments import print_result, to_keywords


def main(args: Namespace) -> int:
    """Export the weights. Return 1 if there is no gain, too much of it is lost, or rows regress."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:  # An exit, unlike the signal, removes the draft.
        result = ship(**to_keywords(args))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print_result(result, as_json=args.json)
    return 1 if result.outcome in ("no_gain", "falls_short") or result.regression == "worse" else 0
