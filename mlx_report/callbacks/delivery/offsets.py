"""How much of a journal each destination of a tracker is known to have.

Only a clean finish counts, unless a tracker's flush is durable: most SDKs lose their buffer when
the process is killed. Up to version 0.3, the receipts of W&B and SwanLab named no destination.
Such a receipt counts for the next one that is used, so that nothing is sent twice.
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
from mlx_report.runs.layout import LABELS_FILE, journal_path
from mlx_report.runs.migrations import guess_tracker_store
from mlx_report.runs.records import RunInfo
from mlx_report.utils.files import lock_folder, write_bytes

_RECEIPTS = "delivered"


class Receipt(msgspec.Struct, frozen=True):
    """How far into the journal one tracker is."""

    offset: int = 0
    open: bool = False  # A relay began, and has not ended.
    labels: int | None = None  # a checksum of the name, tags and note that the tracker was given
    offline: bool = False  # The records are in the SDK's local files, and not with its service.
    store: str | None = None  # for a tracker that has a choice of them
    has_gap: bool = False  # A record after `offset` was lost, and later ones may have arrived.

    def covers(self, info: RunInfo) -> bool:
        has_labels = self.labels == labels_checksum(info)
        has_labels |= self.labels is None and not (info.path / LABELS_FILE).exists()
        return has_labels and self.offset >= journal_path(info.path, info.rank).stat().st_size


def labels_checksum(info: RunInfo) -> int:
    return zlib.crc32(ascii((info.name, info.tags, info.note)).encode())


def receipt_path(run: Path, tracker: str, rank: int) -> Path:
    return run / _RECEIPTS / f"{quote(tracker, safe='')}-{rank}.json"


def receipt_for(name: str, tracker: Tracker, info: RunInfo) -> tuple[Path | None, str | None]:
    """Configure a tracker, and return the path of its destination's receipt and that destination.

    A tracker that is disabled has no receipt.
    """
    if hasattr(tracker, "configure"):
        tracker.configure(info)
    path, store = _receipt_of_store(name, tracker, info)
    if getattr(tracker, "is_disabled", False):
        return None, None
    return path, store


def _receipt_of_store(name: str, tracker: Tracker, info: RunInfo) -> tuple[Path, str | None]:
    path = receipt_path(info.path, name, info.rank)
    if not hasattr(tracker, "choose_store"):
        return path, None
    first = read_receipt(path)
    store = tracker.choose_store(
        first.store or (guess_tracker_store(name, info.path) if first.offset else None)
    )
    if first.store in (None, store):
        return path, store
    return receipt_path(info.path, f"{name}@{zlib.crc32(ascii(store).encode())}", info.rank), store


@contextlib.contextmanager
def sole_sender(run: Path) -> Iterator[None]:
    """Two commands that read one receipt would both send what it lacks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A run that cannot be written has no receipts.
            (run / _RECEIPTS).mkdir(exist_ok=True)
            stack.enter_context(lock_folder(run / _RECEIPTS))
        yield


def trackers_served(run: Path) -> list[str]:
    """Those that the run has reported to, and that can be had again by name."""
    paths = sorted((run / _RECEIPTS).glob("[!.]*-0.json"))
    return list(filter(is_registered, (unquote(p.name.removesuffix("-0.json")) for p in paths)))


def sync_command(run: Path, trackers: list[str]) -> str:
    """The command that sends the trackers what they lack."""
    return shlex.join(["mlx_report", "sync", str(run), "--report-to", ",".join(trackers)])


def read_receipt(path: Path) -> Receipt:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Receipt)
    except (OSError, msgspec.DecodeError):
        return Receipt()


def write_receipt(path: Path, receipt: Receipt) -> None:
    with contextlib.suppress(OSError):  # At worst a later sync sends some records again.
        write_bytes(path, msgspec.json.encode(receipt), durable=False)
