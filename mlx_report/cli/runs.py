"""`mlx_report runs`."""

from argparse import Namespace
from fnmatch import fnmatch

from mlx_report.analysis import run_filters
from mlx_report.analysis.monitored_metrics import apply_monitor
from mlx_report.cli.arguments import load_runs
from mlx_report.runs.labels import parse_tags
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError, warn
from mlx_report.views import as_json, listing
from mlx_report.views.columns import build_columns


def main(args: Namespace) -> int:
    """List the runs that match the filters."""
    by_metric = args.sort not in listing.SORT_KEYS
    if by_metric and args.monitor not in (None, args.sort):
        raise UsageError(f"--sort {args.sort} and --monitor {args.monitor} name different metrics")
    runs = apply_monitor(load_runs(args.paths), args.sort if by_metric else args.monitor, args.mode)

    setting_filters = []
    for argument in args.setting or ():
        name, _, value = argument.partition("=")
        setting_filters.append((run_filters.resolve_setting_name(name, runs), value))
    tags = set(parse_tags(args.tag))
    runs = [run for run in runs if _matches(run, args, tags, setting_filters)]

    key = next((run.objective.key for run in runs if run.objective), "")
    columns = build_columns(runs, [key])
    if len(columns) > 1:
        warn(f"these values are not comparable: {' '.join(column.legend for column in columns)}")
    runs = listing.sort_runs(runs, "best" if by_metric else args.sort, reverse=args.reverse)
    settings = list(dict(setting_filters))
    if args.json:
        print(as_json.dumps([as_json.run_entry_to_json(run, settings) for run in runs]))
    elif runs:
        listing.show_runs(runs, settings)
    else:
        print("No runs match.")
    return 0


def _matches(
    run: StoredRun, args: Namespace, tags: set[str], setting_filters: list[tuple[str, str]]
) -> bool:
    """Return whether a run passes `--status`, `--tag`, `--project`, `--name` and `--setting`."""
    if args.status and run.status not in args.status:
        return False
    if not tags <= set(run.tags):
        return False
    if args.project and run.project != args.project:
        return False
    if args.name and args.name not in run.name and not fnmatch(run.name, args.name):
        return False
    return all(
        run_filters.matches_filter(run_filters.get_setting(run, key), value)
        for key, value in setting_filters
    )
