"""`mlx_report show`."""

from argparse import Namespace

from mlx_report.analysis.monitored_metrics import apply_monitor
from mlx_report.cli.arguments import load_newest_run


def main(args: Namespace) -> int:
    """Print the summary of the newest run under a path."""
    (run,) = apply_monitor([load_newest_run(args.path)], args.monitor, args.mode)
    if args.json:
        from mlx_report.views import as_json

        print(as_json.dumps(as_json.run_to_json(run)))
    else:
        from mlx_report.views.show import show_run

        show_run(run, args.metric or ())
    return 0
