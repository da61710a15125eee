"""`mlx_report eval`."""

from argparse import Namespace

from mlx_report.api.evaluate import evaluate
from mlx_report.cli.arguments import print_result, to_keywords
from mlx_report.utils.messages import warn


def main(args: Namespace) -> int:
    """Evaluate the weights. Return 1 if an `--endpoint` does not serve the fine-tune."""
    try:
        result = evaluate(*args.paths, **to_keywords(args, "paths"))
    except KeyboardInterrupt:
        warn("interrupted. Run the same command to continue")
        raise
    print_result(result, as_json=args.json)
    if result.served is not None and result.served.serves_fine_tune is False:
        return 1
    return 0
