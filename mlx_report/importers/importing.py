"""Choosing the importer for a file or a folder."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..core.messages import UsageError, describe, tell
from ..core.text_files import decode
from . import notebook, tensorboard, trainer_state
from .console import runs_in_log
from .imported_run import ImportedRun
from .sets import with_mean_of_sets

MAX_LOG_BYTES = 2**28


def read_runs(source: Path | BinaryIO, label: str) -> list[ImportedRun]:
    """`label` is what to call the source. Raises UsageError if it has no run."""
    try:
        if not isinstance(source, Path):
            runs = list(_runs_in(_read(source, label), label))
        else:
            runs = list(_runs_below(source) if source.is_dir() else _runs_in_file(source))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{label} is damaged ({describe(error)})") from error
    if not runs:
        raise UsageError(
            f"no training report in {label}; expected a notebook, TensorBoard events, a "
            f"{trainer_state.FILE_NAME}, or the console output of mlx-lm, mlx-vlm or mlx-lm-lora, "
            "with lines such as 'Iter 10: Train loss 2.122, ...'"
        )
    return list(map(with_mean_of_sets, runs))


def _read(file: BinaryIO, label: str) -> bytes:
    if len(data := file.read(MAX_LOG_BYTES + 1)) > MAX_LOG_BYTES:
        raise UsageError(f"{label} is larger than the limit of {MAX_LOG_BYTES >> 20} MiB")
    return data


def _contents(path: Path) -> bytes:
    with path.open("rb") as file:
        return _read(file, str(path))


def _runs_in_file(path: Path) -> Iterator[ImportedRun]:
    return _runs_in(_contents(path), str(path), path.parent)


def _runs_in(data: bytes, label: str, folder: Path | None = None) -> Iterator[ImportedRun]:
    if tensorboard.is_event_file(data):
        return tensorboard.run_in_event_files({label: data})
    text = decode(data, errors="replace")  # Only its numbers are taken.
    document = None
    is_named_json = label.endswith((".json", ".ipynb"))
    if is_named_json or text.lstrip().startswith("{"):
        try:
            document = json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]
        except (ValueError, RecursionError) as error:
            if is_named_json:
                raise UsageError(f"{label} is not valid JSON: {error}") from error
    if notebook.is_notebook(document):
        return notebook.runs_in_notebook(document or {}, label)
    if trainer_state.is_trainer_state(document):
        return trainer_state.runs_in_trainer_state(document or {}, folder)
    return runs_in_log(text, label)


def _runs_below(folder: Path) -> Iterator[ImportedRun]:
    """A `Trainer`'s fullest state, or else a run for each folder of events."""
    name = trainer_state.FILE_NAME
    if states := [*folder.glob(name), *folder.glob(f"checkpoint-*/{name}")]:
        yield from _fullest_state(states)
        return
    paths = (path for path in folder.rglob(tensorboard.PATTERN) if path.name[0] != ".")
    in_order = sorted(filter(Path.is_file, paths), key=lambda path: (_run_folder(path), path))
    for parent, files in itertools.groupby(in_order, _run_folder):
        for run in tensorboard.run_in_event_files({str(path): _contents(path) for path in files}):
            run.name = "-".join(parent.parts[len(folder.parts) :])
            yield run


def _run_folder(events: Path) -> Path:
    return events.parent.parent if tensorboard.split_of_folder(events) else events.parent


def _fullest_state(states: list[Path]) -> list[ImportedRun]:
    """A crash may have left the last one half written."""
    *others, fullest = sorted(states, key=lambda path: path.stat().st_size)
    try:
        return list(_runs_in_file(fullest))
    except UsageError as error:
        if not others:
            raise
        tell(f"{error}. An earlier state is taken")
        return _fullest_state(others)
