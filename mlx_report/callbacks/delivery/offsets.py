"""Sync offsets: how much of a run's journal each tracker is known to have.

There is one file for each tracker, rank and destination (such as a W&B project). An offset advances
only at a clean finish, unless the tracker's flush is durable: most SDKs lose their buffer when the
process is killed.

Up to version 0.3, the offsets of W&B and SwanLab named no destination. Such an offset counts for
the next destination that is used, so that nothing is sent twice.
"""

import contextlib
import shlex
import zlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from mlx_report.integrations.trackers.protocol import Tracker
from mlx_report.integrations.trackers.registry import is_registered
from mlx_report.runs.layout import LABELS_FILE, get_journal_path
from mlx_report.runs.migrations import guess_tracker_store
from mlx_report.runs.records import RunInfo
from mlx_report.utils.files import lock_folder, write_bytes

_OFFSETS_DIR = "delivered"


class SyncOffset(msgspec.Struct, frozen=True):
    """How far one tracker has got in a journal. The field names are stored as JSON keys.

    Attributes:
        offset: The number of the journal's bytes that the tracker has received.
        open: A sync worker has started, and has not ended.
        labels: A checksum of the name, tags and note that the tracker was given.
        offline: The records are in the SDK's local files, and not on its server.
        store: The destination, for a tracker that has a choice of them.
        has_gap: A record after `offset` was lost, and later ones may have arrived.
    """

    offset: int = 0
    open: bool = False
    labels: int | None = None
    offline: bool = False
    store: str | None = None
    has_gap: bool = False

    def is_up_to_date(self, info: RunInfo) -> bool:
        """Return whether the tracker has the whole journal, and the run's current labels."""
        if self.labels is None:
            has_labels = not (info.path / LABELS_FILE).exists()
        else:
            has_labels = self.labels == compute_labels_checksum(info)
        return has_labels and self.offset >= get_journal_path(info.path, info.rank).stat().st_size


def compute_labels_checksum(info: RunInfo) -> int:
    """Compute a checksum of a run's name, tags and note."""
    return zlib.crc32(ascii((info.name, info.tags, info.note)).encode())


def get_offset_path(run_folder: Path, tracker_name: str, rank: int) -> Path:
    """Return the path of the file that holds a tracker's sync offset for one rank."""
    return run_folder / _OFFSETS_DIR / f"{quote(tracker_name, safe='')}-{rank}.json"


def configure_destination(
    name: str, tracker: Tracker, info: RunInfo
) -> tuple[Path | None, str | None]:
    """Configure a tracker for a run, and let it choose its destination.

    Returns:
        The path of that destination's sync offset, and the destination if the tracker has a choice
        of them. Both are None if the tracker is disabled.
    """
    if hasattr(tracker, "configure"):
        tracker.configure(info)
    path, destination = _choose_destination(name, tracker, info)
    if getattr(tracker, "is_disabled", False):
        return None, None
    return path, destination


def _choose_destination(name: str, tracker: Tracker, info: RunInfo) -> tuple[Path, str | None]:
    """Return the path of a sync offset, and the destination that the tracker chooses.

    The first destination's file is named after the tracker. Those of others add a checksum.
    """
    path = get_offset_path(info.path, name, info.rank)
    if not hasattr(tracker, "choose_store"):
        return path, None
    first = read_sync_offset(path)
    previous_destination = first.store or None
    if previous_destination is None and first.offset:
        previous_destination = guess_tracker_store(name, info.path)
    destination = tracker.choose_store(previous_destination)
    if first.store in (None, destination):
        return path, destination
    checksum = zlib.crc32(ascii(destination).encode())
    return get_offset_path(info.path, f"{name}@{checksum}", info.rank), destination


@contextlib.contextmanager
def lock_offsets(run_folder: Path) -> Iterator[None]:
    """Lock a run's sync offsets, so that two commands cannot both send the same records."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A run that cannot be written has no offsets.
            (run_folder / _OFFSETS_DIR).mkdir(exist_ok=True)
            stack.enter_context(lock_folder(run_folder / _OFFSETS_DIR))
        yield


def list_used_trackers(run_folder: Path) -> list[str]:
    """Return the trackers that a run has reported to, if they can be created again by name."""
    paths = sorted((run_folder / _OFFSETS_DIR).glob("[!.]*-0.json"))
    names = [unquote(path.name.removesuffix("-0.json")) for path in paths]
    return [name for name in names if is_registered(name)]


def format_sync_command(run_folder: Path, trackers: list[str]) -> str:
    """Return the shell command that sends the trackers what they lack of a run."""
    return shlex.join(["mlx_report", "sync", str(run_folder), "--report-to", ",".join(trackers)])


def format_sync_advice(run_folder: Path, trackers: list[str]) -> str:
    """Return the sentence that follows a failed delivery, with the command that repeats it."""
    advice = "All metrics are saved in the run's journal"
    names = [name for name in trackers if is_registered(name)]
    if not names:
        return advice
    return f"{advice}; to send them later: {format_sync_command(run_folder, names)}"


def read_sync_offset(path: Path) -> SyncOffset:
    """Read a sync offset. A missing or damaged file means that nothing has been sent."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=SyncOffset)
    except (OSError, msgspec.DecodeError):
        return SyncOffset()


def write_sync_offset(path: Path, sync_offset: SyncOffset) -> None:
    """Write a sync offset, ignoring errors: at worst, a later sync sends some records again."""
    with contextlib.suppress(OSError):
        write_bytes(path, msgspec.json.encode(sync_offset), durable=False)
