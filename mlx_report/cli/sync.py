"""`mlx_report sync`."""

import os
from argparse import Namespace

from mlx_report.callbacks.delivery.sync import sync_run
from mlx_report.cli.arguments import load_runs, select_newest_run
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.utils.messages import UsageError

_RUN_ID_VARIABLES = {"wandb": "WANDB_RUN_ID", "swanlab": "SWANLAB_RUN_ID"}


def main(args: Namespace) -> int:
    """Send stored runs to trackers. Return 1 if any upload is incomplete."""
    names = list(resolve_trackers(args.report_to))
    if not names:
        raise UsageError("--report-to needs at least one tracker name")
    runs = _runs_to_send(args.path)
    if len(runs) > 1:
        _check_run_ids(names, len(runs))
    incomplete_runs = set()
    for run in runs:
        prefix = f"{escape_unprintable(str(run.path))}: " if len(runs) > 1 else ""
        # Each run gets new trackers, since one that is stuck may still use its state.
        for complete, line in sync_run(run, resolve_trackers(names), again=args.again):
            print(prefix + line)
            if not complete:
                incomplete_runs.add(run.path)
    if len(runs) > 1:
        print(f"Sent {len(runs) - len(incomplete_runs)} of {len(runs)} runs completely.")
    return 1 if incomplete_runs else 0


def _runs_to_send(path: str | None) -> list[StoredRun]:
    """Return every run under a path. Without one, only the latest: an upload cannot be undone."""
    runs = load_runs([path or "."])
    if path is not None or len(runs) == 1:
        return runs
    latest = select_newest_run(runs)
    print(escape_unprintable(f"Sending the latest of {len(runs)} runs, {latest.path}."))
    print("To send all the runs in a folder, pass that folder.")
    return [latest]


def _check_run_ids(names: list[str], run_count: int) -> None:
    """Refuse to send several runs while an environment variable gives them all one id."""
    for name, variable in _RUN_ID_VARIABLES.items():
        if name in names and os.environ.get(variable):
            raise UsageError(
                f"{variable} would merge {run_count} runs into one. Unset it, or name one run"
            )
