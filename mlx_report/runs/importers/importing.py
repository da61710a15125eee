"""Choosing the importer for a file or a folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mlx_report.runs.importers import notebook, tensorboard, trainer_state
from mlx_report.runs.importers.console import runs_in_log
from mlx_report.runs.importers.imported_run import ImportedRun, with_mean_of_sets
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.text_files import decode_text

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
        raise UsageError(f"{label} is damaged ({describe_error(error)})") from error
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
        return iter(tensorboard.runs_in_event_files([(label, data)]).values())
    text = decode_text(data, errors="replace")  # Only its numbers are taken.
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
    """The runs in a `Trainer`'s states, or else a run for each folder of events."""
    name = trainer_state.FILE_NAME
    if states := [*folder.glob(name), *folder.glob(f"checkpoint-*/{name}")]:
        yield from _runs_in_states(states)
        return
    paths = (path for path in folder.rglob(tensorboard.PATTERN) if path.name[0] != ".")
    files = ((str(path), _contents(path)) for path in sorted(paths) if path.is_file())
    for run_folder, run in tensorboard.runs_in_event_files(files).items():
        run.name = "-".join(run_folder.parts[len(folder.parts) :])
        yield run


def _runs_in_states(states: list[Path]) -> list[ImportedRun]:
    """The fullest state of each, since a folder that was used again has those of several."""
    runs: list[ImportedRun] = []
    owners: dict[str, ImportedRun] = {}
    for folder, run in _fullest_first(states):
        owner = next((each for each in runs if _begins_with(each, run)), run)
        owners[str(folder)] = owner
        if owner is run:
            run.name = folder.name
            runs.append(run)
    if len(runs) > 1:  # Only a checkpoint's own state says whose its weights are.
        owners = {at: run for at, run in owners.items() if Path(at).match("checkpoint-*")}
        for run in runs:
            run.saved = {step: at for step, at in run.saved.items() if owners.get(at) is run}
    return runs


def _fullest_first(states: list[Path]) -> Iterator[tuple[Path, ImportedRun]]:
    """Each with its folder. A crash may have left a state half written."""
    by_size, has_any = sorted(states, key=lambda path: path.stat().st_size, reverse=True), False
    for path in by_size:
        try:
            for run in _runs_in_file(path):
                has_any = True
                yield path.parent, run
        except UsageError as error:
            if path == by_size[-1] and not has_any:
                raise
            warn(f"{error}. Another state is taken")


def _begins_with(run: ImportedRun, earlier: ImportedRun) -> bool:
    pairs = zip(run.points, earlier.points, strict=False)
    return all(repr(one[:2]) == repr(other[:2]) for one, other in pairs)  # NaN equals NaN so.
