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
# The real page needs slow imports, which would delay the first step.
_PLACEHOLDER = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<meta http-equiv="refresh" content="3">
<link rel="icon" href="data:,">
<title>mlx-report</title>
<p>The run started at {time}. If its report is not here a minute later, it may have died.</p>
</html>
"""

# Takes a run's folder, and the seconds until the next refresh or None for the final page.
PageWriter = Callable[[Path, float | None], None]


class LivePage:
    """Rewrites a run's HTML report at intervals, which grow as the run ages.

    It does so even if nothing was reported, since an open tab takes silence for the run's death.

    Attributes:
        path: The page. Until the first refresh of a new run, it is a placeholder.
    """

    def __init__(self, run_folder: Path, write_page: PageWriter) -> None:
        self.path = run_folder / REPORT_FILE
        self._run_folder = run_folder
        self._write_page = write_page
        self._closed = threading.Event()
        with contextlib.suppress(OSError), self.path.open("x", encoding="utf-8") as file:
            file.write(_PLACEHOLDER.format(time=time.strftime("%Y-%m-%d %H:%M:%S")))
        self._thread = threading.Thread(
            target=self._refresh_until_closed, name="mlx-report page", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._thread.start()

    def close(self, *, write_final: bool) -> None:
        """Stop refreshing. Call this after the run has ended.

        Args:
            write_final: Write the page once more. False if someone else is going to.
        """
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        if write_final:
            self._write(None)

    def _refresh_until_closed(self) -> None:
        started_at = time.monotonic()
        interval = MIN_REFRESH_SECONDS
        rest = 0.0
        is_first_write = True
        while not self._closed.wait(interval):
            is_fresh = self._is_younger_than(interval / 2)
            age = time.monotonic() - started_at
            interval = max(min(age / 20, MAX_REFRESH_SECONDS), MIN_REFRESH_SECONDS, rest)
            if is_fresh:  # A launcher and its companion both refresh it, and one is enough.
                continue
            cpu_time_before = time.thread_time()
            self._write(interval)
            if not is_first_write:  # The first write is slow only because it imports the views.
                rest = _REST_PER_WORK * (time.thread_time() - cpu_time_before)
            is_first_write = False

    def _is_younger_than(self, seconds: float) -> bool:
        try:
            return 0 <= time.time() - self.path.stat().st_mtime < seconds
        except OSError:
            return False

    def _write(self, refresh_seconds: float | None) -> None:
        """Write the page, unless the run's folder is gone for the moment."""
        try:
            if get_journal_path(self._run_folder, 0).exists():
                self._write_page(self._run_folder, refresh_seconds)
        except OSError:  # The journal already warns of a full disk.
            pass
        except Exception as error:  # A broken page must not disturb the training.
            warn(f"the HTML report is no longer being updated ({describe_error(error)})")
            self._closed.set()
