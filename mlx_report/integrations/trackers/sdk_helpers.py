"""Programs end with `wandb.finish()` or `swanlab.finish()`, while the relay is a second behind.

Media as plain files, for the SDKs that take those.

Keys as an SDK will accept them.
"""

import tempfile
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.media import Audio, EncodedImage, Histogram, Media, Table, Text


def fingerprinted(name: str, original: str) -> str:
    """Mark a changed name with a hash of the original, so that two originals stay two."""
    return name if name == original else f"{name}-{zlib.crc32(original.encode()):08x}"


class SeriesNames:
    """A stable name for each key and kind of value, since an SDK's series holds only one kind."""

    def __init__(
        self,
        clean: Callable[[str], str],
        on_new: Callable[[str], None] | None = None,
        mark: str = " ({})",
    ) -> None:
        self._clean, self._on_new, self._mark = clean, on_new, mark
        self._names: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def get(self, key: str, kind: str = "number") -> str:
        name = self._names.get((key, kind))
        if name is None:
            name = fingerprinted(self._clean(key), key)
            while name in self._taken:
                name += self._mark.format(kind)
            self._names[key, kind] = name
            self._taken.add(name)
            if self._on_new is not None:
                self._on_new(name)
        return name


class TemporaryFiles:
    """Files that last until `clear`."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def write(self, media: Media, stem: str = "media") -> str:
        self._folder = self._folder or tempfile.TemporaryDirectory()
        data, suffix = _contents(media)
        path = Path(tempfile.mkdtemp(dir=self._folder.name), f"{stem}.{suffix}")
        path.write_bytes(data)
        return str(path)

    def clear(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            folder.cleanup()


def _contents(media: Media) -> tuple[bytes, str]:
    if isinstance(media, EncodedImage | Audio):
        return media.data, media.suffix
    if isinstance(media, Text):
        return media.text.encode(), "txt"
    if isinstance(media, Table):
        return media.as_json(), "json"
    assert isinstance(media, Histogram)
    return msgspec.json.encode({"counts": media.counts, "edges": media.edges}), "json"


class _RelayThread(threading.local):
    """A relay sets `catch_up` on its own thread, which is where its tracker's methods run."""

    catch_up: Callable[[], None] | None = None


sync_worker_thread = _RelayThread()


class DeliverBeforeClosing:
    """Makes an SDK run's closing method wait for the relay on whose thread this is made."""

    def __init__(self, run: Any, method: str) -> None:
        self.closed = False
        self._run, self._method = run, method
        self._stock, self._catch_up = getattr(run, method), sync_worker_thread.catch_up
        setattr(run, method, self._close)

    def remove(self) -> None:
        if getattr(self._run, self._method) == self._close:
            setattr(self._run, self._method, self._stock)

    def _close(self, *args: Any, **kwargs: Any) -> Any:
        if self._catch_up is not None:
            self._catch_up()
        self.closed = True
        return self._stock(*args, **kwargs)
