"""Stored runs, as programs and notebooks get them."""

import os
from pathlib import Path
from typing import Any

from ..store import run as stored
from ..store.search import runs_below


class Run(stored.Run):
    """A run's folder, whether the run is live, finished or crashed.

    Each part is read when first used and then kept. `refresh` brings in later reports.
    """

    def _repr_html_(self) -> str:
        from ..views.notebook import run_as_html

        return run_as_html(self)


class _Runs(list[Run]):
    """A list that a notebook shows as a table."""

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return _Runs(found) if isinstance(at, slice) else found

    def _repr_html_(self) -> str | None:
        from ..views.notebook import runs_as_html

        return runs_as_html(list(self)) if self else None


def find_runs(path: str | os.PathLike[str] = ".") -> list[Run]:
    """The runs at or below a folder, oldest first.

    Hidden folders and virtual environments are not searched. A run that cannot be opened is named
    on standard error and left out.
    """
    return _Runs(runs_below(Path(path), Run))
