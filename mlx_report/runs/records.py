"""Stream a journal as the `Record`s that trackers receive, without rolled-back steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlx_report.runs.events import Report, Resume, System, decode
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.history import Rollbacks
from mlx_report.runs.layout import get_journal_path
from mlx_report.runs.media import Media
from mlx_report.runs.media.folder import MediaFolder
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.messages import warn

# A run's results by key, such as its best value and its verdict, for a tracker's run table.
SummaryValues = dict[str, float | str]


@dataclass(frozen=True, slots=True)
class Record:
    """One report, as plain values.

    `step` counts training iterations, except for system metrics: their `axis` is "seconds", and
    their `step` is the time since the run began. `sdk_objects` has the originals of those `media`
    that were logged as objects of this tracker's SDK, such as a `wandb.Image`.
    """

    step: int
    time: float
    values: dict[str, float]
    media: dict[str, Media] = field(default_factory=dict)
    rank: int = 0
    axis: Literal["iteration", "seconds"] = "iteration"
    sdk_objects: dict[str, Any] = field(default_factory=dict)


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
    trainer: int | None = None  # the trainer's process id, if the tracker runs in another process
    group: str | None = None
    job_type: str | None = None
    entity: str | None = None


class RecordReader:
    """Streams one rank's records from a byte offset on, without keeping them in memory."""

    def __init__(self, run: Path, rank: int, offset: int = 0) -> None:
        self.follower = JournalFollower(get_journal_path(run, rank), offset)
        self._rank = rank
        self._media_folder = MediaFolder(run)
        self._rollbacks: Rollbacks | None = None
        self._line = 0
        self._warned_keys: set[str] = set()

    def read(self) -> Iterator[Record]:
        """Yield the records that are new since the last call."""
        if self._rollbacks is None:
            self._rollbacks = self._scan_for_rollbacks()
        for entry in self.follower.read():
            self._line += 1
            if isinstance(entry, Report) and self._rollbacks.is_kept(self._line, entry.step):
                yield Record(
                    step=entry.step,
                    time=entry.time,
                    values=entry.values,
                    media=self._load_media(entry),
                    rank=self._rank,
                )
            elif isinstance(entry, System):
                yield Record(
                    step=entry.seconds,
                    time=entry.time,
                    values=entry.values,
                    rank=self._rank,
                    axis="seconds",
                )

    def _scan_for_rollbacks(self) -> Rollbacks:
        """Read ahead for resumes, since each one discards reports that come before it."""
        rollbacks = Rollbacks()
        scanner = JournalFollower(self.follower.path, self.follower.offset)
        for line, entry in enumerate(scanner.read(), 1):
            if isinstance(entry, Resume):
                rollbacks.add(line, entry.step)
        return rollbacks

    def _load_media(self, report: Report) -> dict[str, Media]:
        """Load a report's media. Skip any that fail to load, with one warning for each key."""
        media = {}
        for key, description in (report.media or {}).items():
            try:
                media[key] = self._media_folder.load(description)
            except ValueError as error:
                if key not in self._warned_keys:
                    self._warned_keys.add(key)
                    warn(f"skipped {key!r} at step {report.step}: {error}")
        return media


def find_offset_after(journal: Path, offset: int, time: float, step: int | None) -> int:
    """Return the byte offset just past the first record with this time and step.

    Args:
        offset: Where the search starts. It is returned if there is no such record.
        step: None matches any step. System metrics are matched by time alone.
    """
    with journal.open("rb") as file:
        end = file.seek(offset)
        while line := file.readline(MAX_LINE_BYTES):
            end += len(line)
            try:
                entry = decode(line)
            except ValueError:
                continue
            if entry.time != time:
                continue
            if isinstance(entry, System):
                return end
            if isinstance(entry, Report) and step in (None, entry.step):
                return end
    return offset
