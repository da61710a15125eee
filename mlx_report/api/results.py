"""The base class of the results of `check`, `evaluate`, `compare`, `sweep` and `ship`."""

import contextlib
import html
import io
import os
from typing import Any

from mlx_report.runs.run import StoredRun

PathLike = str | os.PathLike[str]


def to_path_string(path_or_run: PathLike | StoredRun) -> str:
    """Return a path, or a run's folder, as a string."""
    if isinstance(path_or_run, StoredRun):
        return os.fspath(path_or_run.path)
    return os.fspath(path_or_run)


class CommandResult:
    """A result that prints itself as its command does, and that a notebook displays."""

    def show(self) -> None:
        """Print what the command prints."""
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.show()
        return "\n".join(line.rstrip() for line in printed.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f'<pre style="overflow-x: auto">{html.escape(repr(self))}</pre>'
