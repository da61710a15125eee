"""The public `Run` class, and `find_runs`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_report.runs import run as stored
from mlx_report.runs.search import search_runs

if TYPE_CHECKING:
    from mlx_report.analysis.verdict import Verdict


class Run(stored.StoredRun):
    """A run's folder, whether the run is live, finished or crashed.

    Each part is read when first used and then kept. Call `refresh` to read later reports.
    """

    @property
    def verdict(self) -> "Verdict | None":
        """The verdict that training ended with, or None if there are no per-example results.

        If the training lacks a baseline, this is the verdict of `eval`.
        """
        from mlx_report.analysis.stored_results import read_training_verdict

        return read_training_verdict(self)

    @property
    def final_verdict(self) -> "Verdict | None":
        """The verdict that `show` prints: that of `eval` if it has scored the best weights."""
        from mlx_report.analysis.stored_results import read_verdict

        return read_verdict(self)

    def table(self) -> list[dict[str, Any]]:
        """Return its logged values as one row per step, which `pandas.DataFrame` accepts."""
        from mlx_report.views.tables import tabulate_steps

        return tabulate_steps([self]).rows

    def _repr_html_(self) -> str:
        from mlx_report.views.notebook import render_run_html

        return render_run_html(self)


class Runs(list[Run]):
    """A list that a notebook shows as a table."""

    def __getitem__(self, index: Any) -> Any:
        selected = super().__getitem__(index)
        return Runs(selected) if isinstance(index, slice) else selected

    def table(self) -> list[dict[str, Any]]:
        """Return one row of settings and results per run, which `pandas.DataFrame` accepts."""
        from mlx_report.views.tables import tabulate_runs

        return tabulate_runs(list(self)).rows

    def _repr_html_(self) -> str | None:
        from mlx_report.views.notebook import render_runs_html

        return render_runs_html(list(self)) if self else None


def find_runs(path: str | os.PathLike[str] = ".") -> Runs:
    """Find the runs at or below a folder, oldest first.

    Hidden folders and virtual environments are not searched. A run that cannot be opened is named
    on standard error and left out.
    """
    return Runs(search_runs(Path(path), Run))
