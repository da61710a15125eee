"""Trackio, in `TRACKIO_DIR` or else its default folder.

It knows a run by its name, so ours ends with part of the id. It has no outcome, so that is a value.
"""

import re
import textwrap
from typing import Any

from ..core.status import Status
from ..store.record import Record, RunInfo
from .media_files import TemporaryFiles
from .names import SeriesNames

_RESERVED = ("project", "run", "timestamp", "step", "time", "metrics", "outcome")


class TrackioTracker:
    """Logs to Trackio's local store, and to the same run after a resume."""

    def choose_store(self, earlier: str | None) -> str:
        """Trackio settles on its folder when it is imported."""
        from trackio.utils import TRACKIO_DIR

        return str(TRACKIO_DIR.resolve())

    def start(self, info: RunInfo) -> None:
        import trackio
        from trackio.sqlite_storage import SQLiteStorage

        project, ending = (info.project or "mlx-report")[:60], f"-{info.id[-6:]}"
        known = (name for name in SQLiteStorage.get_runs(project) if name.endswith(ending))
        # Trackio keeps names that begin with `_` for itself.
        settings = {re.sub("^_+(.*)", r"\1_", k): v for k, v in info.config.items()}
        labels = {"tags": list(info.tags), "note": info.note}
        self._sdk, self._step, self._files = trackio, 0, TemporaryFiles()
        self._run = trackio.init(
            project,
            next(known, re.sub(r"[/\\]|^\.", "_", info.name[:100]) + ending),
            config=settings | {name: value for name, value in labels.items() if value},
            resume="allow",
            embed=False,
            capture_console=False,  # Printed text can hold secrets.
        )
        self._names = SeriesNames(_clean)
        self.flush_is_durable = hasattr(self._run, "_flush_queues_inline")

    def write(self, record: Record) -> None:
        row: dict[str, Any] = {self._names.get(key): value for key, value in record.values.items()}
        self._step = max(self._step, record.step)
        for key, media in record.media.items():
            row[self._names.get(key, media.kind)] = self._converted(media)
        self._run.log(row, step=record.step)
        self._files.clear()

    def _converted(self, media: Any) -> Any:
        if media.kind == "text":  # In Markdown, only a code block is left as it is.
            return self._sdk.Markdown(textwrap.indent(media.text, "    "))
        if media.kind == "histogram":
            return self._sdk.Histogram(np_histogram=(media.counts, media.edges))
        if media.kind == "table":
            return self._sdk.Table(columns=media.columns, data=media.rows)
        return getattr(self._sdk, media.kind.title())(
            self._files.write(media), caption=media.caption
        )

    def flush(self) -> None:
        if self.flush_is_durable:
            with self._run._client_lock:
                self._run._flush_queues_inline()

    def finish(self, status: Status) -> None:
        self._run.log({"outcome": self._sdk.Markdown(status)}, step=self._step)
        self._run.finish()


def _clean(key: str) -> str:
    if key in _RESERVED or key.startswith("__"):
        return f"{key}_".lstrip("_") or "_"
    return key
