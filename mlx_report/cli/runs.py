"""`mlx_report runs`."""

from argparse import Namespace
from fnmatch import fnmatch

from mlx_report.analysis import run_filters
from mlx_report.analysis.monitored_metrics import apply_monitor
from mlx_report.cli.arguments import runs_at
from mlx_report.runs.labels import parse_tags
from mlx_report.utils.messages import UsageError, warn
from mlx_report.views import as_json, listing
from mlx_report.views.columns import build_columns


def main(args: Namespace) -> int:
    by_metric = args.sort not in listing.ORDERS
    if by_metric and args.monitor not in (None, args.sort):
        raise UsageError(f"--sort {args.sort} and --monitor {args.monitor} name different metrics")
    found = apply_monitor(runs_at(args.paths), args.sort if by_metric else args.monitor, args.mode)
    asked = [each.partition("=") for each in args.setting or ()]
    wanted = [(run_filters.resolve_setting_name(name, found), value) for name, _, value in asked]
    settings, tags = list(dict(wanted)), set(parse_tags(args.tag))
    chosen = [
        run
        for run in found
        if (not args.status or run.status in args.status)
        and tags <= set(run.tags)
        and all(
            run_filters.matches_filter(run_filters.get_setting(run, key), value)
            for key, value in wanted
        )
        and (not args.project or run.project == args.project)
        and (not args.name or args.name in run.name or fnmatch(run.name, args.name))
    ]
    key = next((run.objective.key for run in chosen if run.objective), "")
    if len(scales := build_columns(chosen, [key])) > 1:
        warn(f"these values do not compare: {' '.join(each.legend for each in scales)}")
    chosen = listing.sort_runs(chosen, "best" if by_metric else args.sort, reverse=args.reverse)
    if args.json:
        print(as_json.dumps([as_json.list_entry(run, settings) for run in chosen]))
    elif chosen:
        listing.show_runs(chosen, settings)
    else:
        print("No run matches.")
    return 0
