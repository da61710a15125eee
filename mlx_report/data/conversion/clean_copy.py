"""`check --write`: a folder that trains, without the bad rows and with rows held out.

The folder of `check --write`, in which nothing is ever overwritten.
"""

import contextlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem
from mlx_report.data.conversion.split_assignment import (
    LEFT_OUT,
    TEST,
    TRAIN,
    VALID,
    Numbers,
    share_out,
)
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.leaks import ANSWER, INDEX, Mask, RowHashes
from mlx_report.data.problems import faults_of
from mlx_report.integrations.mlx_lm.data import SPLITS
from mlx_report.utils.files import remove_path, temporary_path
from mlx_report.utils.messages import UsageError, warn


def resolve_destination(folder: Path) -> Path:
    """Resolve any `..`, which means another folder once the missing ones before it are made."""
    return folder.resolve() if ".." in folder.parts else folder


def check_destination(folder: Path) -> None:
    """Raise UsageError unless the folder is new or empty."""
    folder = resolve_destination(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise _not_empty(folder)


@contextlib.contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder for the copy's files, and move them into place once all are written.

    Raises:
        UsageError: The files cannot be written, or another process has filled the folder.
    """
    folder = resolve_destination(folder)
    existed = folder.exists()
    try:
        with temporary_path(folder) as draft:
            draft.mkdir(parents=True)
            yield draft
            _publish(draft, folder)
    except BaseException as error:
        if not existed:
            with contextlib.suppress(OSError):  # It is not empty if another process writes there.
                folder.rmdir()
        if isinstance(error, OSError):
            raise UsageError(f"cannot write {folder}: {error.strerror}") from error
        raise


def _publish(draft: Path, folder: Path) -> None:
    check_destination(folder)
    training = folder / "train.jsonl"
    try:
        training.touch(exist_ok=False)  # Of two writers, only one can create it.
    except FileExistsError:
        raise _not_empty(folder) from None
    published = [training]
    try:
        # The training file is last, so that a copy which is cut short does not train.
        for name in ("test.jsonl", "valid.jsonl", "train.jsonl"):
            if (draft / name).exists():
                published.append((draft / name).replace(folder / name))
    except BaseException:
        for path in published:
            remove_path(path)
        raise


def _not_empty(folder: Path) -> UsageError:
    return UsageError(f"--write {folder} is not an empty folder; give a new name")


@dataclass(frozen=True, kw_only=True)
class CleanCopy:
    """What was written.

    Attributes:
        written: The number of rows in each file.
        left_out: The number of rows that were dropped, for each kind of problem.
        displaced: The number of rows whose split may change when rows are added.
        notes: The rows that were dropped or moved in making the splits, by their original lines.
    """

    written: dict[str, int]
    left_out: dict[str, int]
    displaced: int
    notes: list[DataProblem]


def write_clean_copy(
    folder: Path,
    splits: dict[str, SplitInspector],
    lines: dict[str, Iterable[str]],
    batch_size: int,
    *,
    shuffles: bool,
) -> CleanCopy | None:
    """Write the rows that have no fault, or return None if too few would be left.

    Args:
        lines: The inspected rows as JSON, in order.
    """
    rows = _Rows(splits)
    shared = share_out(rows.table, rows.earlier, rows.homes, rows.records, batch_size)
    sides = shared.of_rows
    training_rows = int((sides == TRAIN).sum())
    if training_rows < batch_size:
        warn(f"only {training_rows} training rows would be left, so no copy was written")
        return None
    if not (sides == VALID).any():
        warn("the copy has no validation set: there are too few rows, or too few different prompts")
    side_of_line = np.full(sum(split.rows for split in splits.values()), LEFT_OUT)
    side_of_line[rows.line_indices] = sides
    all_lines = (line for name in splits for line in lines[name])
    with all_or_nothing(folder) as draft:
        written = _write_rows(draft, zip(side_of_line.tolist(), all_lines, strict=True))
        if shuffles:
            _shuffle(draft / "train.jsonl")
    overlaps = (sides == LEFT_OUT) & (rows.homes != LEFT_OUT)
    notes = rows.problems("held_out_overlap", overlaps)
    notes += rows.problems("moved_to_validation", (sides == VALID) & (rows.homes == TEST))
    if splits["train"].labels.counts():
        is_learned = np.isin(rows.table[:, ANSWER], rows.table[sides == TRAIN, ANSWER])
        notes += rows.problems("untrained_label", (sides != LEFT_OUT) & ~is_learned)
    left_out = rows.left_out + Counter(leak=int(overlaps.sum()))
    return CleanCopy(
        written=written, left_out=dict(left_out), displaced=shared.displaced, notes=notes
    )


class _Rows:
    """The readable rows of all the splits, one after another.

    Attributes:
        table: Their hashes, with an `INDEX` that counts them from 0.
        earlier: The hashes of their earlier turns, with the same index.
        homes: Each row's split, or `LEFT_OUT` if it has a fault that drops it.
        records: A number for the record that each row came from.
        line_indices: Each row's place among all rows, the unreadable ones included.
        left_out: The number of dropped rows for each kind of problem.
    """

    def __init__(self, splits: dict[str, SplitInspector]) -> None:
        self._splits = splits
        self.left_out = Counter[str]()
        tables = []
        earlier = []
        homes = []
        records = []
        start = 0
        for name, split in splits.items():
            table = split.identities()
            side = SPLITS.index(name)
            numbers = [split.source.row_number(index) for index in table[:, INDEX].tolist()]
            records.append(np.array(numbers, np.int64) * len(SPLITS) + side)
            homes.append(np.where(self._dropped(split, table), LEFT_OUT, side))
            turns = split.earlier_turns()
            turns[:, INDEX] += start
            earlier.append(turns)
            table[:, INDEX] += start
            tables.append(table)
            start += split.rows
        self.table: RowHashes = np.concatenate(tables)
        self.earlier: RowHashes = np.concatenate(earlier)
        self.homes: Numbers = np.concatenate(homes)
        self.records: Numbers = np.concatenate(records)
        self.line_indices = self.table[:, INDEX].copy()
        self.table[:, INDEX] = np.arange(len(self.table))
        self.earlier[:, INDEX] = np.searchsorted(self.line_indices, self.earlier[:, INDEX])

    def _dropped(self, split: SplitInspector, table: RowHashes) -> Mask:
        dropped = set[int]()
        for fault, indices in faults_of(split).items():
            if PROBLEM_KINDS[fault.kind].drops_rows:
                self.left_out[fault.kind] += len(set(indices) - dropped)
                dropped.update(indices)
        return np.isin(table[:, INDEX], list(dropped))

    def problems(self, kind: str, chosen: Mask) -> list[DataProblem]:
        """Name the chosen rows by their files and lines."""
        numbers, sides = np.divmod(self.records[chosen], len(SPLITS))
        problems = []
        for name, split in self._splits.items():
            lines = np.unique(numbers[sides == SPLITS.index(name)]).tolist()
            if lines:
                source = split.source
                problems.append(
                    DataProblem(
                        kind, source.name, lines, PROBLEM_KINDS[kind].description, source.unit
                    )
                )
        return problems


def _write_rows(folder: Path, rows: Iterable[tuple[int, str]]) -> dict[str, int]:
    counts, files = Counter[int](), {}
    with contextlib.ExitStack() as stack:
        for side, line in rows:
            if side == LEFT_OUT:
                continue
            if side not in files:
                path = folder / f"{SPLITS[side]}.jsonl"
                files[side] = stack.enter_context(path.open("w", encoding="utf-8"))
            files[side].write(f"{line}\n")
            counts[side] += 1
    return {SPLITS[side]: counts[side] for side in sorted(counts)}


def _shuffle(path: Path) -> None:
    """mlx-lm's batches are of neighbouring rows, and tables tend to be sorted by their labels."""
    in_order = path.replace(path.with_suffix(".in-order"))
    with in_order.open("rb") as rows, path.open("wb") as shuffled:
        starts = array("q", [0])
        for line in rows:
            starts.append(starts[-1] + len(line))
        for index in np.random.default_rng(0).permutation(len(starts) - 1):
            rows.seek(starts[index])
            shuffled.write(rows.readline())
