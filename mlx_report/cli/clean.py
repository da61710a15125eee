"""`mlx_report clean`."""

from argparse import Namespace

from ..clean import cleanup
from ..views import as_json
from ..views import cleanup as view
from .paths import only_run, runs_at


def main(args: Namespace) -> int:
    doomed = [only_run(name) for name in args.run or ()]
    others = runs_at(args.paths or ["."]) if args.paths or not doomed else []
    items = cleanup.what_can_go(others, doomed, numbered=args.numbered)
    if args.yes:
        items = cleanup.delete(items)
    if args.json:
        print(as_json.dumps(view.as_json(items, deleted=args.yes)))
    else:
        view.show_cleanup(items, deleted=args.yes)
    return 0
