"""`mlx_report clean`."""

from argparse import Namespace

from mlx_report.api import clean
from mlx_report.cli.arguments import only_run, runs_at
from mlx_report.views import as_json
from mlx_report.views import cleanup as view


def main(args: Namespace) -> int:
    doomed = [only_run(name) for name in args.run or ()]
    others = runs_at(args.paths or ["."]) if args.paths or not doomed else []
    items = clean.what_can_go(others, doomed, numbered=args.numbered)
    if args.yes:
        items = clean.delete(items)
    if args.json:
        print(as_json.dumps(view.as_json(items, deleted=args.yes)))
    else:
        view.show_cleanup(items, deleted=args.yes)
    return 0
