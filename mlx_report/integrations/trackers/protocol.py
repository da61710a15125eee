"""The `Tracker` protocol, which a class implements to send runs to another service."""

from typing import Protocol, runtime_checkable

from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.training_callback import Status


class RecordsLost(OSError):  # noqa: N818 (warnings print this name)
    """An SDK has dropped records that it had accepted, though it may have kept later ones."""


@runtime_checkable
class Tracker(Protocol):
    """Sends a run's records to one service.

    All four methods are called on one background thread, in journal order, and may block or raise
    without touching the training. Import the SDK in `start`, not in the constructor.

    Optional attributes, all false unless set:

    - `all_ranks`: run on every rank with that rank's records, not on rank 0 alone.
    - `system_samples`: also get the machine's samples, whose `axis` is "seconds".
    - `starts_afresh`: `start` discards what earlier starts of this run left, so after a resume or
      in a `sync` the tracker gets the whole run again and not only the part that it lacks.
    - `keep_records()`: the next `start` only adds what was logged after `finish`, so
      `starts_afresh` may be false for it.
    - `flush_is_durable`: what has been flushed survives a kill, and need not be sent again.
    - `is_disabled`: after `configure`, the SDK discards everything, so nothing counts as sent.
    - `is_offline`: after `start`, the records go to local files in place of the service.
    - `last_record`: after `start`, the time and step of the last record that the service has.
    - `configure(info)`: read the SDK's settings, before `choose_store` and `start`.
    - `refill()`: after `start`, accept records that are older than the service's last one.
    - `config_overrides()`: settings that the service has for this run already, as in a sweep.
    - `update_config(settings)`: take settings that the run has gained since `start`.
    - `write_summary(summary)`: before `finish`, take the best value, verdict and status by key.
    - `upload_seconds`: time that a call may take beyond `finish_timeout`, for large uploads.
    - `is_set_offline()`: the user has chosen offline logging, so `sync` expects no more.
    - `needs_this_process()`: whether it must stay here, and not move to the companion process.
    - `choose_store(earlier)`: before `start`, name the store that the records will go to, with no
      secret. `earlier` is the one that the run first went to. Each store has its own sync offset.
    """

    def start(self, info: RunInfo) -> None:
        """Open the run, or reopen the one with this `info.id`."""
        return

    def write(self, record: Record) -> None:
        """Take one record. Its step may repeat an earlier one, or be lower."""
        return

    def flush(self) -> None:
        """Send whatever is buffered. This is called after each batch of records."""
        return

    def finish(self, status: Status) -> None:
        """Close the run with its true outcome."""
        return
