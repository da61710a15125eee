"""Save and load a run's media: a description goes in the journal, and large parts in files."""

import hashlib
import re
from pathlib import Path
from typing import Any

from mlx_report.runs.layout import MEDIA_DIR
from mlx_report.runs.media import MEDIA_CLASSES, Media

MediaDescription = dict[str, Any]

_FILE_NAME = re.compile(rf"{MEDIA_DIR}/[0-9a-f]+\.[a-z0-9]+")


class MediaFolder:
    """The media files of one run. New ones wait in `added` for the journal to write them."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.added: list[tuple[Path, bytes]] = []

    def describe(self, media: Media) -> MediaDescription:
        """Return the journal's description of a value, and queue its files in `added`."""
        return {"kind": media.kind, **media.to_journal(self)}

    def load(self, description: MediaDescription) -> Media:
        """Rebuild a value from its description and its files.

        Raises:
            ValueError: The value is damaged, its file is missing, or its kind is unknown.
        """
        try:
            kind = description["kind"]
            if isinstance(kind, str) and kind not in MEDIA_CLASSES:
                raise ValueError(
                    f"its type, {kind!r}, needs a newer version of mlx-report. Upgrade mlx-report"
                )
            return MEDIA_CLASSES[kind].from_journal(description, self)
        except (KeyError, TypeError) as error:
            raise ValueError("its description is damaged") from error
        except OSError as error:
            raise ValueError(str(error)) from error

    def add(self, data: bytes, suffix: str) -> str:
        """Queue a file in `added`, and return its name relative to the run's folder."""
        # Named by content, so that no key ever becomes part of a path.
        name = f"{MEDIA_DIR}/{hashlib.sha256(data).hexdigest()[:32]}.{suffix}"
        self.added.append((self._run / name, data))
        return name

    def read(self, name: str) -> bytes:
        """Read a media file, or raise ValueError if the name points anywhere else."""
        if not _FILE_NAME.fullmatch(name):
            raise ValueError("it refers to a file outside the run's media folder")
        return (self._run / name).read_bytes()
