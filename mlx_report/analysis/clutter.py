"""Files that `mlx_report clean` can delete."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ..store.run import Run

Kind = Literal["checkpoints", "rolled-back bests", "numbered files", "whole run"]


class File(NamedTuple):
    """`names` counts its hard links."""

    inode: int
    names: int
    size: int


@dataclass(frozen=True)
class Clutter:
    """One kind of one run's files."""

    kind: Kind
    run: Run
    files: dict[Path, File]

    @classmethod
    def of(cls, kind: Kind, run: Run, paths: Iterable[Path]) -> "Clutter":
        statuses = {path: path.lstat() for path in paths}
        return cls(
            kind, run, {p: File(s.st_ino, s.st_nlink, s.st_size) for p, s in statuses.items()}
        )


def bytes_freed(items: Iterable[Clutter]) -> list[int]:
    """By each, in turn. A file frees nothing until its last name goes."""
    gone, freed = Counter[File](), []
    for item in items:
        gone.update(item.files.values())
        freed.append(
            sum(file.size for file in set(item.files.values()) if gone[file] >= file.names)
        )
    return freed
