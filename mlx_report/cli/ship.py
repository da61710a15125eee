"""`mlx_report ship`."""

from argparse import Namespace

from mlx_report.analysis.exports import is_successful
from mlx_report.api.ship import ship
from mlx_report.cli.arguments import exit_on_sigterm, print_result, to_keywords


def main(args: Namespace) -> int:
    """Export the weights. Return 1 if there is no gain, too much of it is lost, or rows regress."""
    with exit_on_sigterm():
        result = ship(**to_keywords(args))
    print_result(result, as_json=args.json)
    return 0 if is_successful(result.outcome, result.regression) else 1
