"""`check --write`: a folder that trains, without the bad rows and with rows held out."""

import contextlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.messages import UsageError, tell
from ..findings.problem_kinds import KINDS
from ..store.files import remove, scratch
from ..trainers.mlx_lm.data import SPLITS
from .holding_out import LEFT_OUT, TRAIN, VALID, Mask, Numbers, share_out
from .inspection import Inspection
from .leaks import INDEX, RowHashes, leaks
from .problems import faults_of


@dataclass(frozen=True)
class Copy:
    """The number of rows in each file, and of those that were left out for each kind of problem."""

    written: dict[str, int]
    left_out: dict[str, int]


def check_destination(folder: Path) -> None:
    """Raises UsageError unless it is new or empty, so that nothing can be overwritten."""
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise UsageError(f"--write {folder} is not an empty folder; give a new name")


def write_clean_copy(
    folder: Path,
    splits: dict[str, Inspection],
    lines: dict[str, Iterable[str]],
    batch_size: int,
    *,
    shuffles: bool,
) -> Copy | None:
    """`lines` are the inspected rows, in order. None if too few would be left."""
    left_out = Counter[str]()
    sides = _side_of_each_row(splits, batch_size, left_out)
    if (left := int((sides == TRAIN).sum())) < batch_size:
        tell(f"only {left} training rows would be left, so no copy was written")
        return None
    if not (sides == VALID).any():
        tell("the copy has no validation set: there are too few rows, or too few different prompts")
    rows = zip(sides.tolist(), (line for name in splits for line in lines[name]), strict=True)
    with _all_or_nothing(folder) as draft:
        written = _write_rows(draft, rows)
        if shuffles:
            _shuffle(draft / "train.jsonl")
    return Copy(written, dict(+left_out))


def _side_of_each_row(
    splits: dict[str, Inspection], batch_size: int, left_out: Counter[str]
) -> Numbers:
    """For the rows of all the splits, one after another."""
    tables, earlier, homes, records, start = [], [], [], [], 0
    for name, split in splits.items():
        table, is_dropped = _rows_of(split, left_out)
        numbers = np.array([split.source.number(index) for index in table[:, INDEX].tolist()], int)
        records.append(numbers * len(SPLITS) + SPLITS.index(name))
        homes.append(np.where(is_dropped, LEFT_OUT, SPLITS.index(name)))
        table[:, INDEX] += start
        tables.append(table)
        earlier.append(turns := split.earlier_turns())
        turns[:, INDEX] += start
        start += split.rows
    table, by_label = np.concatenate(tables), bool(splits["train"].labels.counts())
    home = np.concatenate(homes)
    shared = share_out(table, home, np.concatenate(records), batch_size, by_label=by_label)
    shared[_leak_from_earlier_turns(table, shared, np.concatenate(earlier))] = LEFT_OUT
    left_out["leak"] += int(((shared == LEFT_OUT) & (home != LEFT_OUT)).sum())
    sides = np.full(start, LEFT_OUT)
    sides[table[:, INDEX]] = shared
    return sides


def _leak_from_earlier_turns(table: RowHashes, sides: Numbers, earlier: RowHashes) -> Mask:
    training = table[sides == TRAIN]
    turns = earlier[np.isin(earlier[:, INDEX], training[:, INDEX])]
    if not len(turns):
        return np.zeros(len(table), bool)
    is_held_out: Mask = sides != TRAIN
    return is_held_out & leaks(table, np.concatenate([training, turns]))


def _rows_of(split: Inspection, left_out: Counter[str]) -> tuple[Numbers, Mask]:
    """And which of them are dropped. Those still link the records that they came from."""
    table, dropped = split.identities(), set[int]()
    for fault, indices in faults_of(split, table).items():
        if KINDS[fault.kind].drops:
            left_out[fault.kind] += len(set(indices) - dropped)
            dropped.update(indices)
    return table, np.isin(table[:, INDEX], list(dropped))


@contextlib.contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    was_there = folder.exists()
    try:
        with scratch(folder) as draft:
            draft.mkdir()
            yield draft
            for name in SPLITS:  # By name: on some drives each file has a twin that moves with it.
                if (file := draft / f"{name}.jsonl").exists():
                    file.replace(folder / file.name)
    except BaseException as error:
        for name in SPLITS:
            remove(folder / f"{name}.jsonl")
        if not was_there:
            remove(folder)
        if isinstance(error, OSError):
            raise UsageError(f"cannot write {folder}: {error.strerror}") from error
        raise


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
