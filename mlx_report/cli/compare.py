"""`mlx_report compare`."""

from argparse import Namespace

from ..findings import comparison
from ..judge.objectives import judged
from ..views import as_json
from ..views.compare import show_comparison
from .paths import runs_at


def main(args: Namespace) -> int:
    monitor = args.monitor or (args.metric if args.mode else None)
    result = comparison.compare(judged(runs_at(args.paths), monitor, args.mode), args.metric)
    if args.json:
        print(as_json.dumps(as_json.compared(result)))
    else:
        show_comparison(result, args.paths, args.metric)
    return 0
