"""Send runs to Trackio: to `TRACKIO_DIR` or its default folder, or to the user's Space or server.

Trackio identifies a run by its name, so our names end with part of the run's id. It does not store
a run's outcome, so that is logged as a value.
"""

import contextlib
import hashlib
import re
import textwrap
import threading
from collections.abc import Iterator
from typing import Any

from mlx_report.integrations.trackers.protocol import RecordsLost
from mlx_report.integrations.trackers.sdk_helpers import (
    SeriesNames,
    TemporaryFiles,
    build_media_row,
)
from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_RESERVED_KEYS = ("project", "run", "timestamp", "step", "time", "metrics", "outcome")
# Trackio's names for the warnings that it gives in place of an error when it drops a batch.
_LOST_BATCH_WARNINGS = (
    "local-sender-loop",
    "persist-logs-fragment",
    "persist-logs-locally",
    "write-logs-fragment",
    "write-logs-to-sqlite",
)

_patch_lock = threading.Lock()


class TrackioTracker:
    """Logs to Trackio's store, and to the same run after a resume."""

    def configure(self, info: RunInfo) -> None:
        """Choose the project, and the suffix that identifies the run."""
        self._project = (info.project or "mlx-report")[:60]
        self._name_suffix = f"-{info.id[-6:]}"

    def choose_store(self, earlier: str | None) -> str:
        """Return the Space, server or folder that Trackio chose when it was imported."""
        from trackio import utils

        folder = str(utils.TRACKIO_DIR.resolve())
        space, server = utils.resolve_space_id_and_server_url(None, None)
        # Version 0.3 stored the bare folder, even for a run that went to a server instead.
        if earlier == folder and not ((space or server) and self._find_stored_name()):
            return folder
        if space:
            return f"hf://spaces/{space}"
        if server:
            return Masker().mask_text(utils.parse_trackio_server_url(server)[0])
        return f"file://{folder}"

    def _find_stored_name(self) -> str | None:
        """Return the run's name in the local folder, if it is there."""
        from trackio.sqlite_storage import SQLiteStorage

        names = SQLiteStorage.get_runs(self._project)
        return next((name for name in names if name.endswith(self._name_suffix)), None)

    def start(self, info: RunInfo) -> None:
        import trackio

        new_name = re.sub(r"[/\\]|^\.", "_", info.name[:100]) + self._name_suffix
        settings = _rename_reserved_settings(info.config)
        labels = {"tags": list(info.tags), "note": info.note, "job_type": info.job_type}
        self._sdk = trackio
        self._last_step = 0
        self._files = TemporaryFiles()
        with _without_hub_lookup(trackio.Run):
            self._run = trackio.init(
                self._project,
                self._find_stored_name() or new_name,
                group=info.group,
                config=settings | {name: value for name, value in labels.items() if value},
                resume="allow",
                embed=False,
                capture_console=False,  # Printed text can hold secrets.
            )
        # The command line can hold secrets. The config is not stored before the first row.
        self._run.config.pop("_Command", None)
        self._run_id = info.id
        self._names = SeriesNames(_sanitize_key)
        self._problem: str | None = None
        self._original_warn = self._run._warn_once
        self._run._warn_once = self._intercept_warning
        self.flush_is_durable = self._run._is_local

    def update_config(self, settings: dict[str, Any]) -> None:
        """Add settings to the run's config. Trackio stores it with the next row."""
        self._run.config.update(_rename_reserved_settings(settings))
        self._run._config_logged = False

    def _intercept_warning(self, kind: str, message: str) -> None:
        """Remember a warning that means that records were lost, and pass any other on."""
        if kind in _LOST_BATCH_WARNINGS:
            self._problem = message
        else:
            self._original_warn(kind, message)

    def write(self, record: Record) -> None:
        row: dict[str, Any] = {self._names.get(key): value for key, value in record.values.items()}
        self._last_step = max(self._last_step, record.step)
        row |= build_media_row(record, self._names, self._convert_media)
        identity = (self._run_id, record.step, record.time, record.values, list(record.media))
        with self._run._client_lock:  # It keeps Trackio's sender off the queue.
            queued = len(self._run._queued_logs)
            self._run.log(row, step=record.step)
            entries = self._run._queued_logs[queued:]
            self._files.clear()
            if not entries or len(entries[0]["metrics"]) < len(row):
                raise RecordsLost(f"it dropped values of step {record.step:,}")
            # Trackio skips an id that it has, so filling a gap repeats none of the later rows.
            entries[0]["log_id"] = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]

    def _convert_media(self, media: Any) -> Any:
        if media.kind == "text":  # In Markdown, only a code block is left as it is.
            return self._sdk.Markdown(textwrap.indent(media.text, "    "))
        if media.kind == "histogram":
            return self._sdk.Histogram(np_histogram=(media.counts, media.edges))
        if media.kind == "table":
            return self._sdk.Table(columns=media.columns, data=media.plain_rows())
        media_class = getattr(self._sdk, media.kind.title())  # Image, Video or Audio
        return media_class(self._files.write(media), caption=media.caption)

    def flush(self) -> None:
        if self.flush_is_durable:
            with self._run._client_lock:
                self._run._flush_queues_inline()
        self._raise_if_records_lost()

    def finish(self, status: Status) -> None:
        self._run.log({"outcome": self._sdk.Markdown(status)}, step=self._last_step)
        self._run.finish()
        self._raise_if_records_lost()
        if not self._run._is_local and (self._run._client is None or self._run._has_local_buffer):
            raise ConnectionError("its server has not received every row")

    def _raise_if_records_lost(self) -> None:
        if self._problem is not None:
            raise RecordsLost(self._problem)


@contextlib.contextmanager
def _without_hub_lookup(run_class: Any) -> Iterator[None]:
    """Keep a new run from sending the user's token to the Hub, to ask for a user name."""
    with _patch_lock:
        get_username = run_class._get_username
        run_class._get_username = lambda run: get_username(run) if run._space_id else None
        try:
            yield
        finally:
            run_class._get_username = get_username


def _rename_reserved_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Move a leading `_` to the end of a name, since Trackio reserves such names."""
    return {re.sub("^_+(.*)", r"\1_", key): value for key, value in config.items()}


def _sanitize_key(key: str) -> str:
    """Rename a key that Trackio reserves, or that we use for the outcome."""
    if key in _RESERVED_KEYS or key.startswith("__"):
        return f"{key}_".lstrip("_") or "_"
    return key
