"""Write the copy of `check --write`: train, valid and test files without the faulty rows.

Nothing is ever overwritten.
"""

import contextlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem
from mlx_report.data.conversion.split_assignment import (
    DROPPED,
    TEST,
    TRAIN,
    VALID,
    IntArray,
    assign_all_to_training,
    assign_splits,
)
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.leaks import ANSWER, INDEX, TURNS, Mask, RowHashes
from mlx_report.data.problems import collect_row_faults
from mlx_report.integrations.mlx_lm.data import SPLITS
from mlx_report.utils.files import remove_path, temporary_path
from mlx_report.utils.messages import UsageError, warn


def resolve_destination(folder: Path) -> Path:
    """Resolve a path that has `..`, whose meaning would change once missing folders are created."""
    return folder.resolve() if ".." in folder.parts else folder


def check_destination(folder: Path) -> None:
    """Raise UsageError unless the folder is new or empty."""
    folder = resolve_destination(folder)
    if not folder.exists():
        return
    if not folder.is_dir() or any(folder.glob("[!.]*")):
        raise _make_not_empty_error(folder)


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
    """Move the finished files from the draft folder into place, or leave none of them there."""
    check_destination(folder)
    training = folder / "train.jsonl"
    try:
        training.touch(exist_ok=False)  # Of two writers, only one can create it.
    except FileExistsError:
        raise _make_not_empty_error(folder) from None
    published = [training]
    try:
        # The training file is last, so that an interrupted copy cannot be trained on.
        for name in ("test.jsonl", "valid.jsonl", "train.jsonl"):
            if (draft / name).exists():
                published.append((draft / name).replace(folder / name))
    except BaseException:
        for path in published:
            remove_path(path)
        raise


def _make_not_empty_error(folder: Path) -> UsageError:
    return UsageError(f"--write {folder} is not an empty folder. Choose a new folder")


@dataclass(frozen=True, kw_only=True)
class CleanCopy:
    """A summary of the copy that was written.

    Attributes:
        written: The number of rows in each file.
        left_out: The number of rows that were dropped, for each kind of problem.
        displaced: The number of rows whose split may change when rows are added.
        repeated: The number of training rows that are written twice, to fill the last batch.
        notes: The rows that were dropped or moved in making the splits, by their original lines.
    """

    written: dict[str, int]
    left_out: dict[str, int]
    displaced: int
    repeated: int
    notes: list[DataProblem]


def write_clean_copy(
    folder: Path,
    splits: dict[str, SplitInspector],
    lines: dict[str, Iterable[str]],
    batch_size: int,
    *,
    shuffle: bool,
    hold_out: bool,
    replayed_lines: Sequence[str],
) -> CleanCopy | None:
    """Write the rows that have no fault, or return None if too few would be left.

    Args:
        lines: The inspected rows as JSON, in order.
        shuffle: Whether to shuffle the training rows.
        hold_out: Whether to write validation and test sets. If not, every row is trained on.
        replayed_lines: New replayed rows as JSON, to spread among the training rows.
    """
    rows = _CombinedRows(splits)
    if hold_out:
        assignment = assign_splits(
            rows.table, rows.earlier, rows.original_splits, rows.record_ids, batch_size
        )
    else:
        assignment = assign_all_to_training(rows.table, rows.original_splits)
    assigned = assignment.by_row
    num_training_rows = int((assigned == TRAIN).sum())
    if num_training_rows < batch_size:
        warn(f"only {num_training_rows} training rows would be left, so no copy was written")
        return None
    if hold_out and not (assigned == VALID).any():
        warn("the copy has no validation set: there are too few rows, or too few different prompts")
    split_of_line = np.full(sum(split.rows for split in splits.values()), DROPPED)
    split_of_line[rows.line_indices] = assigned
    held_out_prompts = rows.table[(assigned == VALID) | (assigned == TEST), TURNS]
    leaks = np.isin(rows.replayed[:, TURNS], held_out_prompts)
    split_of_line[rows.replayed[~leaks, INDEX]] = TRAIN
    all_lines = (line for name in splits for line in lines[name])
    with all_or_nothing(folder) as draft:
        written = _write_rows(draft, zip(split_of_line.tolist(), all_lines, strict=True))
        if shuffle:
            _shuffle(draft / "train.jsonl")
        written["train"] += len(replayed_lines)
        # mlx-lm never trains on the rows of an incomplete last batch.
        repeated = 0 if hold_out else -written["train"] % batch_size
        if replayed_lines or repeated:
            _add_lines(draft / "train.jsonl", written["train"], replayed_lines, repeated)
        written["train"] += repeated
    overlaps = (assigned == DROPPED) & (rows.original_splits != DROPPED)
    notes = rows.make_problems("held_out_overlap", overlaps)
    moved = (assigned == VALID) & (rows.original_splits == TEST)
    notes += rows.make_problems("moved_to_validation", moved)
    if splits["train"].labels.counts():
        is_learned = np.isin(rows.table[:, ANSWER], rows.table[assigned == TRAIN, ANSWER])
        notes += rows.make_problems("untrained_label", (assigned != DROPPED) & ~is_learned)
    left_out = rows.left_out + Counter(leak=int(overlaps.sum() + leaks.sum()))
    return CleanCopy(
        written=written,
        left_out=dict(left_out),
        displaced=assignment.displaced,
        repeated=repeated,
        notes=notes,
    )


class _CombinedRows:
    """The readable rows of all the splits, one after another.

    Attributes:
        table: Their hashes, with an `INDEX` that counts them from 0.
        earlier: The hashes of their earlier turns, with the same index.
        original_splits: Each row's split, or `DROPPED` if it has a fault that drops it.
        record_ids: A number for the record that each row came from.
        line_indices: Each row's place among all rows, the unreadable ones included.
        replayed: The hashes of the replayed rows that have no fault, which `table` does not
            hold. Their `INDEX` is their place among all rows.
        left_out: The number of dropped rows for each kind of problem.
    """

    def __init__(self, splits: dict[str, SplitInspector]) -> None:
        self._splits = splits
        self.left_out = Counter[str]()
        tables = []
        earlier = []
        replayed = []
        original_splits = []
        record_ids = []
        start = 0
        for name, split in splits.items():
            table = split.identities()
            split_id = SPLITS.index(name)
            numbers = [split.source.row_number(index) for index in table[:, INDEX].tolist()]
            record_ids.append(np.array(numbers, np.int64) * len(SPLITS) + split_id)
            faulty = self._find_faulty_rows(split)
            is_faulty = np.isin(table[:, INDEX], faulty)
            original_splits.append(np.where(is_faulty, DROPPED, split_id))
            turns = split.earlier_turn_hashes()
            turns[:, INDEX] += start
            earlier.append(turns)
            hashes = split.replayed_hashes()
            hashes = hashes[~np.isin(hashes[:, INDEX], faulty)]
            hashes[:, INDEX] += start
            replayed.append(hashes)
            table[:, INDEX] += start
            tables.append(table)
            start += split.rows
        self.table: RowHashes = np.concatenate(tables)
        self.earlier: RowHashes = np.concatenate(earlier)
        self.replayed: RowHashes = np.concatenate(replayed)
        self.original_splits: IntArray = np.concatenate(original_splits)
        self.record_ids: IntArray = np.concatenate(record_ids)
        self.line_indices = self.table[:, INDEX].copy()
        self.table[:, INDEX] = np.arange(len(self.table))
        self.earlier[:, INDEX] = np.searchsorted(self.line_indices, self.earlier[:, INDEX])

    def _find_faulty_rows(self, split: SplitInspector) -> list[int]:
        """Return the indices of the rows that a fault excludes, and count them in `left_out`."""
        dropped = set[int]()
        for fault, indices in collect_row_faults(split).items():
            if PROBLEM_KINDS[fault.kind].drops_rows:
                self.left_out[fault.kind] += len(set(indices) - dropped)
                dropped.update(indices)
        return list(dropped)

    def make_problems(self, kind: str, selected: Mask) -> list[DataProblem]:
        """Report the selected rows as one problem for each file, with their original lines."""
        numbers, split_ids = np.divmod(self.record_ids[selected], len(SPLITS))
        description = PROBLEM_KINDS[kind].description
        problems = []
        for name, split in self._splits.items():
            lines = np.unique(numbers[split_ids == SPLITS.index(name)]).tolist()
            if lines:
                source = split.source
                problems.append(
                    DataProblem(
                        kind=kind,
                        file=source.name,
                        lines=lines,
                        description=description,
                        unit=source.unit,
                    )
                )
        return problems


def _write_rows(folder: Path, rows: Iterable[tuple[int, str]]) -> dict[str, int]:
    """Write each line to its split's file, and return the number of rows in each split."""
    counts = Counter[int]()
    files = {}
    with contextlib.ExitStack() as stack:
        for split_id, line in rows:
            if split_id == DROPPED:
                continue
            if split_id not in files:
                path = folder / f"{SPLITS[split_id]}.jsonl"
                files[split_id] = stack.enter_context(path.open("w", encoding="utf-8"))
            files[split_id].write(f"{line}\n")
            counts[split_id] += 1
    return {SPLITS[split_id]: counts[split_id] for split_id in sorted(counts)}


def _add_lines(path: Path, total: int, new_lines: Sequence[str], repeated: int) -> None:
    """Spread new lines evenly among a file's own, and then repeat its first lines at the end.

    Args:
        total: The number of lines, with the new ones.
    """
    original = path.replace(path.with_suffix(".original"))
    with original.open("rb") as own_lines, path.open("wb") as output:
        added = 0
        for position in range(1, total + 1):
            if added < position * len(new_lines) // total:
                output.write(f"{new_lines[added]}\n".encode())
                added += 1
            else:
                output.write(own_lines.readline())
        own_lines.seek(0)
        output.writelines(islice(own_lines, repeated))


def _shuffle(path: Path) -> None:
    """Shuffle a file's lines with a fixed seed, without holding them in memory.

    mlx-lm batches neighbouring rows, and tables tend to be sorted by their labels.
    """
    in_order = path.replace(path.with_suffix(".in-order"))
    with in_order.open("rb") as rows, path.open("wb") as shuffled:
        starts = array("q", [0])
        for line in rows:
            starts.append(starts[-1] + len(line))
        for index in np.random.default_rng(0).permutation(len(starts) - 1):
            rows.seek(starts[index])
            shuffled.write(rows.readline())
