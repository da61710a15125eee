"""Helpers that the commands share: resolving paths to runs, and printing results."""

import contextlib
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlx_report.api.results import CommandResult
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import collect_runs
from mlx_report.utils.messages import UsageError
from mlx_report.views.as_json import dumps

_RUNS_LISTED = 5


def load_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Load the runs at or below the paths. Raises UsageError if there are none."""
    return collect_runs(paths, StoredRun)


def load_newest_run(path: str) -> StoredRun:
    """Load the run under a path that was last started or resumed."""
    return select_newest_run(load_runs([path]))


def select_newest_run(runs: Sequence[StoredRun]) -> StoredRun:
    """Return the run that was last started or resumed. In a tie, the later one in the list wins."""
    return max(reversed(runs), key=lambda run: run.last_started)


def load_single_run(path: str) -> StoredRun:
    """Load the run under a path. Raises UsageError unless there is exactly one."""
    runs = load_runs([path])
    if len(runs) > 1:
        listed = ", ".join(f"{run.path} ({run.status})" for run in runs[-_RUNS_LISTED:])
        raise UsageError(f"{path} has {len(runs)} runs; name one, such as: {listed}")
    return runs[0]


def resolve_output_file(name: str) -> Path:
    """Resolve an output path. Refuse a folder or device, which an atomic write would replace."""
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write to {name}: it is not a regular file")
    return path


def to_keywords(args: Namespace, *excluded: str) -> dict[str, Any]:
    """Return the flags that were given as keywords, without `--json` and the `excluded` ones."""
    skipped = {"command", "json", *excluded}
    return {
        name: value
        for name, value in vars(args).items()
        if name not in skipped and value is not None
    }


def to_changed_keywords(args: Namespace, parser: ArgumentParser) -> dict[str, Any]:
    """Return only the keywords that differ from the parser's defaults."""
    keywords = to_keywords(args)
    return {name: value for name, value in keywords.items() if value != parser.get_default(name)}


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exit during the block, so that `finally` clauses clean up."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def print_result(result: CommandResult, *, as_json: bool) -> None:
    """Print a command's result, as text or as JSON."""
    if as_json:
        print(dumps(result.as_json()))
    else:
        result.show()
