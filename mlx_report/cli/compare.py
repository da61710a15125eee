"""`mlx_report compare`."""

from argparse import Namespace

from mlx_report.api.compare import compare
from mlx_report.cli.arguments import print_result


def main(args: Namespace) -> int:
    """Rank the runs, and show how they differ."""
    result = compare(*args.paths, monitor=args.monitor, mode=args.mode, metric=args.metric)
    print_result(result, as_json=args.json)
    return 0
