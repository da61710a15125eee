"""`mlx_report show`."""

from argparse import Namespace

from ..judge.objectives import judged
from .paths import newest_run


def main(args: Namespace) -> int:
    (run,) = judged([newest_run(args.path)], args.monitor, args.mode)
    if args.json:
        from ..views import as_json

        print(as_json.dumps(as_json.full(run)))
    else:
        from ..views.show import show_run

        show_run(run, args.metric or ())
    return 0
