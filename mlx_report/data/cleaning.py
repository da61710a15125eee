"""`check --write`: a copy of the data without its bad rows, and with a validation set."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..core.messages import UsageError, tell
from ..findings.data_report import DROPPED_IN_A_COPY, DataReport
from ..store.files import remove, scratch
from ..trainers.mlx_lm.data import SPLITS
from .inspection import Inspection
from .leaks import leaks

Lines = Callable[[str], Iterator[tuple[int, str]]]  # a split's rows, by number, as JSON

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.1, 1000


def check_destination(folder: Path) -> None:
    """Raises UsageError unless it is new or empty, so that nothing can be overwritten."""
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise UsageError(f"--write {folder} is not an empty folder; give a new name")


def write_clean_copy(
    folder: Path, splits: dict[str, Inspection], report: DataReport, lines: Lines, batch_size: int
) -> dict[str, int] | None:
    """Returns the number of rows in each file or, if too few would be left, None."""
    kept = {name: _sound_rows(split, report) for name, split in splits.items()}
    moved = np.empty(0, np.int64)
    if (valid := len(kept.get("valid", ()))) < batch_size:
        wanted = min(int(_VALIDATION_SHARE * len(kept["train"])), _MOST_VALIDATION_ROWS)
        moved = _held_out(kept["train"], max(wanted, batch_size) - valid)
    if (left := len(kept["train"]) - len(moved)) < batch_size:
        tell(f"only {left} training rows would be left, so no copy was written")
        return None
    was_there = folder.exists()
    try:
        with scratch(folder) as draft:
            counts = _write_rows(draft, kept, set(moved.tolist()), lines)
            for name in counts:  # By name: on some drives each file has a twin that moves with it.
                (draft / f"{name}.jsonl").replace(folder / f"{name}.jsonl")
    except BaseException as error:
        for name in SPLITS:
            remove(folder / f"{name}.jsonl")
        if not was_there:
            remove(folder)
        if isinstance(error, OSError):
            raise UsageError(f"cannot write {folder}: {error.strerror}") from error
        raise
    return counts


def _write_rows(
    folder: Path, kept: dict[str, NDArray[np.int64]], held_out: set[int], lines: Lines
) -> dict[str, int]:
    """The training rows that are `held_out` go to the validation file."""
    folder.mkdir()
    counts, files = Counter[str](), {}
    with contextlib.ExitStack() as stack:
        for name, table in kept.items():
            numbers = set(table[:, 0].tolist())
            for number, line in lines(name):
                if number not in numbers:
                    continue
                target = "valid" if name == "train" and number in held_out else name
                if target not in files:
                    path = folder / f"{target}.jsonl"
                    files[target] = stack.enter_context(path.open("w", encoding="utf-8"))
                files[target].write(f"{line}\n")
                counts[target] += 1
    return dict(counts)


def _sound_rows(split: Inspection, report: DataReport) -> NDArray[np.int64]:
    own = (each for each in report.problems if each.file == split.source.name)
    dropped = [
        line for problem in own if problem.kind in DROPPED_IN_A_COPY for line in problem.lines
    ]
    table = split.identities()
    return np.compress(~np.isin(table[:, 0], dropped), table, axis=0)


def _held_out(table: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """The numbers of about that many rows, drawn the same each time, with any that they leak to."""
    chosen = np.zeros(len(table), bool)
    chosen[np.random.default_rng(0).permutation(len(table))[:count]] = True
    while (leaked := leaks(table[chosen], table[~chosen])).any():
        sources, count = table[chosen][leaked], int(chosen.sum())
        chosen |= leaks(table, sources)
        if chosen.sum() == count:
            break
    return np.compress(chosen, table[:, 0])
