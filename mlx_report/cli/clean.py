"""`mlx_report clean`."""

from argparse import Namespace

from mlx_report.api import clean
from mlx_report.cli.arguments import load_runs, load_single_run
from mlx_report.views import as_json
from mlx_report.views import cleanup as view


def main(args: Namespace) -> int:
    """List the files that can be deleted, and delete them with `--yes`."""
    runs_to_delete = [load_single_run(name) for name in args.run or ()]
    runs = []
    if args.paths or not runs_to_delete:
        runs = load_runs(args.paths or ["."])
    groups = clean.find_deletable_files(runs, runs_to_delete, numbered=args.numbered)
    if args.yes:
        groups = clean.delete_files(groups)
    if args.json:
        print(as_json.dumps(view.as_json(groups, deleted=args.yes)))
    else:
        view.show_cleanup(groups, deleted=args.yes)
    return 0
