"""Keeping a run's HTML report up to date during training, on a background thread."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from mlx_report.runs.layout import REPORT_FILE, get_journal_path
from mlx_report.utils.messages import describe_error, warn

MIN_REFRESH_SECONDS = 10.0
MAX_REFRESH_SECONDS = 60.0
# Seconds of rest per second of work, so that the page takes at most 1% of a core on any run.
_REST_PER_WORK = 100

# Takes a run's folder, and the seconds until the next refresh or None for the final page.
PageWriter = Callable[[Path, float | None], None]


class LivePage:
    """Rewrites a run's HTML report whenever its journal has grown, less often as the run ages."""

    def __init__(self, run_folder: Path, write_page: PageWriter) -> None:
        self._run_folder = run_folder
        self._write_page = write_page
        self._closed = threading.Event()
        self._has_written = False
        self._thread = threading.Thread(
            target=self._refresh_until_closed, name="mlx-report page", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._thread.start()

    def close(self) -> None:
        """Stop refreshing. Call this after the run has ended.

        A page that was written is written once more, so that it does not show the run as running.
        """
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._has_written:
            self._write_if_stale(None)

    def _refresh_until_closed(self) -> None:
        started_at = time.monotonic()
        interval = MIN_REFRESH_SECONDS
        while not self._closed.wait(interval):
            age = time.monotonic() - started_at
            interval = min(max(age / 20, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS)
            cpu_time_before = time.thread_time()
            is_first_write = not self._has_written
            self._write_if_stale(interval)
            if not is_first_write:  # The first write is slow only because it imports the views.
                interval = max(interval, _REST_PER_WORK * (time.thread_time() - cpu_time_before))

    def _write_if_stale(self, refresh_seconds: float | None) -> None:
        """Write the page if it is older than the journal. With None, always write it."""
        page = self._run_folder / REPORT_FILE
        try:
            reported_at = get_journal_path(self._run_folder, 0).stat().st_mtime
            if refresh_seconds is None or not page.exists() or page.stat().st_mtime <= reported_at:
                self._has_written = True
                self._write_page(self._run_folder, refresh_seconds)
        except OSError:  # The journal already warns of a full disk.
            pass
        except Exception as error:  # A broken page must not disturb the training.
            warn(f"the HTML report is no longer being updated ({describe_error(error)})")
            self._closed.set()
