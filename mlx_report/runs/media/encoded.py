"""What images, videos and sounds have in common."""

from typing import Any, ClassVar, Self

from mlx_report.runs.media.base import Media, MediaFiles
from mlx_report.runs.media.text import Text


class EncodedMedia(Media):
    """A file with a caption. The journal names the file, and `data` holds its bytes."""

    suffix: ClassVar[str]
    data: bytes
    caption: str | None

    def _keep(self, data: bytes, caption: str | None) -> None:
        self.data = data
        self.caption = None if caption is None else Text(caption).text

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"file": files.add(self.data, self.suffix), "caption": self.caption}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        media = cls.__new__(cls)
        media._keep(files.read(fields["file"]), fields["caption"])
        return media
