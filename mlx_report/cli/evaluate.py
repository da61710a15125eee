"""`mlx_report eval`."""

from argparse import Namespace

from mlx_report.api.evaluate import evaluate
from mlx_report.cli.arguments import keywords, print_result
from mlx_report.utils.messages import warn


def main(args: Namespace) -> int:
    """Exits with 1 if the fine-tune has not arrived at an `--endpoint`."""
    try:
        result = evaluate(*args.paths, **keywords(args, "paths"))
    except KeyboardInterrupt:
        warn("interrupted. The same command goes on from here")
        raise
    print_result(result, args.json)
    return int(result.served is not None and result.served.has_arrived is False)
