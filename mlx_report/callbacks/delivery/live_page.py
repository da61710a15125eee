"""Keeping a live run's page current, on a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from mlx_report.runs.layout import REPORT_FILE, journal_path
from mlx_report.utils.messages import describe_error, warn

MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 10.0, 60.0
_REST_PER_WORK = 100  # It takes a hundredth of a core at most, however long the run's journal.

PageWriter = Callable[[Path, float | None], None]  # of a run, and the seconds until the next


class LivePage:
    """Writes it often while the run is young, and only when the journal has grown."""

    def __init__(self, run: Path, write: PageWriter) -> None:
        self._run, self._write, self._closed = run, write, threading.Event()
        self._has_written = False
        self._thread = threading.Thread(target=self._keep, name="mlx-report page", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._thread.start()

    def close(self) -> None:
        """Once the run has ended, so that no page is left saying that it goes on."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._has_written:
            self._write_if_behind(None)

    def _keep(self) -> None:
        began, wait = time.monotonic(), MIN_REFRESH_SECONDS
        while not self._closed.wait(wait):
            wait = min(
                max((time.monotonic() - began) / 20, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS
            )
            work, is_warm = time.thread_time(), self._has_written
            self._write_if_behind(wait)
            if is_warm:  # The first time loads the views.
                wait = max(wait, _REST_PER_WORK * (time.thread_time() - work))

    def _write_if_behind(self, follow: float | None) -> None:
        page = self._run / REPORT_FILE
        try:
            reported = journal_path(self._run, 0).stat().st_mtime
            if follow is None or not page.exists() or page.stat().st_mtime <= reported:
                self._has_written = True
                self._write(self._run, follow)
        except OSError:  # A full disk is the journal's to report.
            pass
        except Exception as error:  # No view is worth disturbing the training.
            warn(f"the page is no longer kept current ({describe_error(error)})")
            self._closed.set()
