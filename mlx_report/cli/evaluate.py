"""`mlx_report eval`."""

from argparse import Namespace

from ..api.evaluate import evaluate
from ..core.messages import tell
from .printing import keywords, print_result


def main(args: Namespace) -> int:
    """Exits with 1 if the fine-tune has not arrived at an `--endpoint`."""
    try:
        result = evaluate(*args.paths, **keywords(args, "paths"))
    except KeyboardInterrupt:
        tell("interrupted. The same command goes on from here")
        raise
    print_result(result, args.json)
    return int(result.served is not None and result.served.has_arrived is False)
