"""Media as plain files, for the SDKs that take those."""

import tempfile
from pathlib import Path

import msgspec

from mlx_report.media import Audio, Histogram, Media, Picture, Table, Text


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
    if isinstance(media, Picture | Audio):
        return media.data, media.suffix
    if isinstance(media, Text):
        return media.text.encode(), "txt"
    if isinstance(media, Table):
        return media.as_json(), "json"
    assert isinstance(media, Histogram)
    return msgspec.json.encode({"counts": media.counts, "edges": media.edges}), "json"
