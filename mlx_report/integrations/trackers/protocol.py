"""The `Tracker` protocol, which a class implements to send runs to another service."""

from typing import Protocol, runtime_checkable

from mlx_report.runs.records import Record, RunInfo
from mlx_report.utils.training_callback import Status


class RecordsLost(OSError):  # noqa: N818 (warnings print this name)
    """An SDK has dropped records that it had accepted, though it may have kept later ones."""


@runtime_checkable
class Tracker(Protocol):
    """Sends a run's records to one service.

    All methods are called on one background thread, in journal order. They may block or raise
    without affecting the training. Import the SDK in `start`, not in the constructor.

    Optional attributes, which are false or None unless they are set:

    - `all_ranks`: Run on every rank with that rank's records, and not only on rank 0.
    - `system_samples`: Also receive system metrics, in records whose `axis` is "seconds".
    - `starts_afresh`: `start` discards the run's earlier data. After a resume or in a `sync`, the
      tracker therefore receives the whole run, and not only the part that it lacks.
    - `flush_is_durable`: Flushed records survive a kill, and need not be sent again.
    - `is_disabled`: The SDK discards everything, so nothing counts as sent. Set it in `configure`.
    - `is_offline`: The records go to local files, and not to the service. Set it in `start`.
    - `last_record`: The time and step of the last record that the service has. Set it in `start`.
    - `upload_seconds`: The time that a call may take beyond `finish_timeout`, for large uploads.

    Optional methods:

    - `configure(info)`: Read the SDK's settings. It is called before `choose_store` and `start`.
    - `choose_store(earlier)`: Return the name of the destination, without any secret. `earlier` is
      the run's first destination, or None. Delivery is tracked separately for each destination.
    - `config_overrides()`: Return settings that the service already has, as in a sweep.
    - `update_config(settings)`: Add settings that the run has gained since `start`.
    - `write_summary(summary)`: Store the best value, verdict and status, before `finish`.
    - `refill()`: Accept records that are older than the service's last one, after `start`.
    - `keep_records()`: Keep the earlier data at the next `start`, despite `starts_afresh`. It is
      called before sending values that were logged after `finish`.
    - `is_set_offline()`: Return whether the user chose offline logging, which `sync` then accepts.
    - `needs_this_process()`: Return whether the tracker cannot move to the companion process.
    """

    def start(self, info: RunInfo) -> None:
        """Open the run, or reopen the one with this `info.id`."""
        return

    def write(self, record: Record) -> None:
        """Receive one record. Its step may repeat an earlier one, or be lower."""
        return

    def flush(self) -> None:
        """Send whatever is buffered. This is called after each batch of records."""
        return

    def finish(self, status: Status) -> None:
        """Close the run with its final status."""
        return
