"""The results of a run that trackers show in their run tables: best value, verdict and status."""

import threading
from pathlib import Path

from mlx_report.runs.records import SummaryValues
from mlx_report.runs.run import Journals, StoredRun
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_callback import Status


class Summarizer:
    """Computes the summary of one run for all its trackers.

    It reads each journal line only once, since a loop may finish its run after every epoch.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._journals: Journals | None = None

    def summarize(self, run_folder: Path, status: Status) -> SummaryValues:
        """Return the summary by key. It is empty if the run's folder cannot be read."""
        with self._lock:
            try:
                return _summarize_run(self._open_run(run_folder), status)
            except (OSError, UsageError):  # The journal has warned about its folder already.
                return {}

    def _open_run(self, run_folder: Path) -> StoredRun:
        run = StoredRun(run_folder)
        if self._journals is None:
            self._journals = run.journals
        run.journals = self._journals
        run.refresh()
        return run


def _summarize_run(run: StoredRun, status: Status) -> SummaryValues:
    """Return the summary, without any key that the program has logged itself."""
    from mlx_report.analysis.stored_results import read_verdict  # It is slow to import.

    logged_keys = {*run.keys(), *run.media_keys()}
    summary: SummaryValues = {}
    if status != "running":
        summary["run_status"] = status
    best = run.best
    if best is not None:
        summary[f"best/{best.key}"] = best.value
        summary["best/step"] = best.step
    verdict = read_verdict(run)
    if verdict is not None and verdict.outcome is not None:
        summary["verdict"] = verdict.outcome
        summary["verdict_conclusion"] = verdict.conclusion.value
    return {key: value for key, value in summary.items() if key not in logged_keys}
