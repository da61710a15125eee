"""What a tracker is handed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlx_report.media import Media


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
