"""Helpers that the trackers share: series names, media files, and flushing before a finish."""

import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.media import Audio, EncodedImage, Histogram, Media, Table, Text
from mlx_report.runs.records import Record


def add_hash_if_changed(name: str, original: str) -> str:
    """Append a hash of the original to a changed name, so that different originals stay apart."""
    if name == original:
        return name
    return f"{name}-{zlib.crc32(original.encode()):08x}"


class SeriesNames:
    """Gives each key and kind of value a stable name, since an SDK's series holds only one kind.

    Args:
        sanitize: Turns a key into a name that the SDK accepts.
        on_new: Called once with each new name.
        suffix_format: Formats the kind of value into a suffix for a name that is already taken.
    """

    def __init__(
        self,
        sanitize: Callable[[str], str],
        on_new: Callable[[str], None] | None = None,
        suffix_format: str = " ({})",
    ) -> None:
        self._sanitize = sanitize
        self._on_new = on_new
        self._suffix_format = suffix_format
        self._names: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def get(self, key: str, kind: str = "number") -> str:
        """Return the series name for a key and kind of value, and assign one on first use."""
        name = self._names.get((key, kind))
        if name is not None:
            return name
        name = add_hash_if_changed(self._sanitize(key), key)
        while name in self._taken:
            name += self._suffix_format.format(kind)
        self._names[key, kind] = name
        self._taken.add(name)
        if self._on_new is not None:
            self._on_new(name)
        return name


def build_media_row(
    record: Record, names: SeriesNames, convert: Callable[[Media], Any]
) -> dict[str, Any]:
    """Return a record's media as SDK objects by series name, using the user's own where given."""
    row = {}
    for key, media in record.media.items():
        name = names.get(key, media.kind)
        if key in record.sdk_objects:
            row[name] = record.sdk_objects[key]
        else:
            row[name] = convert(media)
    return row


class UsersConfigs:
    """Distinguishes the user's settings from those that we add, in runs that the user has opened.

    Otherwise a second reporter in the same SDK run would inherit the settings of the first.
    """

    def __init__(self) -> None:
        self._added_keys: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def read(self, run: Any) -> dict[str, Any]:
        """Return the settings that the user, or a sweep, has put in a run's config."""
        added_keys = self._added_keys.get(run, set())
        return {key: value for key, value in dict(run.config).items() if key not in added_keys}

    def select_additions(self, run: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that would replace none of the user's, and remember them as ours."""
        users_settings = self.read(run)
        additions = {key: value for key, value in settings.items() if key not in users_settings}
        self._added_keys.setdefault(run, set()).update(additions)
        return additions


class TemporaryFiles:
    """Writes media to temporary files, for the SDKs that take paths."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def write(self, media: Media, stem: str = "media") -> str:
        """Write the media to a new file that lasts until `clear`, and return its path."""
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory()
        data, suffix = _serialize_media(media)
        path = Path(tempfile.mkdtemp(dir=self._folder.name), f"{stem}.{suffix}")
        path.write_bytes(data)
        return str(path)

    def clear(self) -> None:
        """Delete all the files that were written so far."""
        folder = self._folder
        self._folder = None
        if folder is not None:
            folder.cleanup()


def _serialize_media(media: Media) -> tuple[bytes, str]:
    """Return the bytes and the suffix of a file that holds the media."""
    if isinstance(media, EncodedImage | Audio):
        return media.data, media.suffix
    if isinstance(media, Text):
        return media.text.encode(), "txt"
    if isinstance(media, Table):
        return media.as_json(), "json"
    assert isinstance(media, Histogram)
    return msgspec.json.encode({"counts": media.counts, "edges": media.edges}), "json"


class _SyncWorkerThread(threading.local):
    """Holds the function that waits until this thread's sync worker has delivered every record.

    A sync worker sets `catch_up` on its own thread, which is where its tracker's methods run.
    """

    catch_up: Callable[[], None] | None = None


sync_worker_thread = _SyncWorkerThread()


class DeliverBeforeClosing:
    """Patches the method that closes an SDK's run, so that it first waits for pending records.

    Programs often end with `wandb.finish()` or `swanlab.finish()` while the sync worker is still a
    second behind. Create this on that worker's thread.

    Attributes:
        closed: The program has closed the run itself.
    """

    def __init__(self, run: Any, method: str) -> None:
        self.closed = False
        self._run = run
        self._method = method
        self._original_close = getattr(run, method)
        self._catch_up = sync_worker_thread.catch_up
        setattr(run, method, self._close)

    def remove(self) -> None:
        """Restore the original method, unless other code has patched it since."""
        if getattr(self._run, self._method) == self._close:
            setattr(self._run, self._method, self._original_close)

    def _close(self, *args: Any, **kwargs: Any) -> Any:
        if self._catch_up is not None:
            self._catch_up()
        self.closed = True
        return self._original_close(*args, **kwargs)
