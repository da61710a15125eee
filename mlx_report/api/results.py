"""What the results of `check`, `evaluate`, `compare` and `ship` have in common."""

import contextlib
import html
import io
import os
from typing import Any

from mlx_report.runs.run import StoredRun

PathLike = str | os.PathLike[str]


def to_path_string(place: PathLike | StoredRun) -> str:
    return os.fspath(place.path if isinstance(place, StoredRun) else place)


class CommandResult:
    """A result that prints itself as its command does, and that a notebook displays."""

    def show(self) -> None:
        """Print what the command prints."""
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        """What the command's `--json` has."""
        raise NotImplementedError

    def __repr__(self) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.show()
        return "\n".join(line.rstrip() for line in printed.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f'<pre style="overflow-x: auto">{html.escape(repr(self))}</pre>'
