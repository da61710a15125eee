"""From a command's flags to a function's keywords, and from its result to the screen.

From the paths on a command line to runs and files.
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_report.api.results import CommandResult
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import collect_runs
from mlx_report.utils.messages import UsageError
from mlx_report.views.as_json import dumps

_RUNS_LISTED = 5


def runs_at(paths: Sequence[str]) -> list[StoredRun]:
    return collect_runs(paths, StoredRun)


def newest_run(path: str) -> StoredRun:
    """The run that was last started or resumed."""
    return max(reversed(runs_at([path])), key=lambda run: run.last_started)


def only_run(path: str) -> StoredRun:
    runs = runs_at([path])
    if len(runs) > 1:
        listed = ", ".join(f"{run.path} ({run.status})" for run in runs[-_RUNS_LISTED:])
        raise UsageError(f"{path} has {len(runs)} runs; name one, such as: {listed}")
    return runs[0]


def output_file(name: str) -> Path:
    """An atomic write replaces what has the name, which must not be a folder, device or link."""
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write to {name}: it is not a regular file")
    return path


def keywords(args: Namespace, *others: str) -> dict[str, Any]:
    """The flags that were given, but for `--json` and the `others`."""
    skipped = {"command", "json", *others}
    return {k: value for k, value in vars(args).items() if k not in skipped and value is not None}


def print_result(result: CommandResult, as_json: bool) -> None:
    if as_json:
        print(dumps(result.as_json()))
    else:
        result.show()
