"""A journal as `Record`s, without the steps that a resume rolled back.

What a tracker is handed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlx_report.runs.events import Report, Resume, System, decode
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.history import Rollbacks
from mlx_report.runs.layout import journal_path
from mlx_report.runs.media import Media
from mlx_report.runs.media.folder import MediaFolder
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.messages import warn


@dataclass(frozen=True, slots=True)
class Record:
    """One report, as plain values.

    `step` counts training iterations. The machine's samples keep off that axis: their `axis` is
    "seconds", and their `step` is the time since the run began.
    """

    step: int
    time: float
    values: dict[str, float]
    media: dict[str, Media] = field(default_factory=dict)
    rank: int = 0
    axis: Literal["iteration", "seconds"] = "iteration"


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The run that the records belong to. Secrets in `config` are already masked."""

    id: str
    name: str
    project: str | None
    config: dict[str, Any]
    path: Path
    log_dir: Path
    rank: int = 0
    world_size: int = 1
    finish_timeout: float = 30.0
    # False when the command line or the git remote holds a secret, which an SDK would upload.
    collect_metadata: bool = True
    tags: tuple[str, ...] = ()
    note: str | None = None
    trainer: int | None = None  # its process id, where the tracker runs in another


class RecordReader:
    """Streams one rank's records from a byte offset on, holding none of them."""

    def __init__(self, run: Path, rank: int, offset: int = 0) -> None:
        self.follower = JournalFollower(journal_path(run, rank), offset)
        self._rank, self._files = rank, MediaFolder(run)
        self._rollbacks: Rollbacks | None = None
        self._line = 0
        self._missing: set[str] = set()

    def read(self) -> Iterator[Record]:
        """The records that are new since the last call."""
        if self._rollbacks is None:
            self._rollbacks = self._look_ahead()
        for entry in self.follower.read():
            self._line += 1
            if isinstance(entry, Report) and self._rollbacks.spare(self._line, entry.step):
                yield Record(entry.step, entry.time, entry.values, self._media(entry), self._rank)
            elif isinstance(entry, System):
                yield Record(entry.seconds, entry.time, entry.values, {}, self._rank, "seconds")

    def _look_ahead(self) -> Rollbacks:
        rollbacks = Rollbacks()
        for line, entry in enumerate(
            JournalFollower(self.follower.path, self.follower.offset).read(), 1
        ):
            if isinstance(entry, Resume):
                rollbacks.add(line, entry.step)
        return rollbacks

    def _media(self, report: Report) -> dict[str, Media]:
        media = {}
        for key, description in (report.media or {}).items():
            try:
                media[key] = self._files.load(description)
            except ValueError as error:
                if key not in self._missing:
                    self._missing.add(key)
                    warn(f"skipped {key!r} at step {report.step}: {error}")
        return media


def find_offset_after(journal: Path, offset: int, time: float, step: int | None) -> int:
    """The end of the first record from `offset` on with this time and step, or else `offset`."""
    with journal.open("rb") as file:
        end = file.seek(offset)
        while line := file.readline(MAX_LINE_BYTES):
            end += len(line)
            with contextlib.suppress(ValueError):
                entry = decode(line)
                at = entry.step if isinstance(entry, Report) else step
                if isinstance(entry, Report | System) and entry.time == time and step in (None, at):
                    return end
    return offset
