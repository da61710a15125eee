"""Read the runs in a file, a folder or a stream, with the importer that fits its format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mlx_report.runs.importers import console, tensorboard, trainer_state
from mlx_report.runs.importers.imported_run import ImportedRun, with_mean_validation_loss
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.text_files import decode_text

MAX_LOG_BYTES = 2**28


def read_runs(source: Path | BinaryIO, label: str) -> list[ImportedRun]:
    """Read the runs in a console log, a notebook, TensorBoard events or a Trainer's state.

    Args:
        label: What to call the source in messages.

    Raises:
        UsageError: The source is damaged or too large, or has no run.
    """
    try:
        if not isinstance(source, Path):
            runs = list(_parse_runs(_read_limited(source, label), label))
        elif source.is_dir():
            runs = list(_read_folder(source))
        else:
            runs = list(_read_file(source))
    except UsageError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"{label} is damaged ({describe_error(error)})") from error
    if not runs:
        raise UsageError(
            f"no training report in {label}; expected a notebook, TensorBoard events, a "
            f"{trainer_state.FILE_NAME}, or the console output of mlx-lm, mlx-vlm or mlx-lm-lora, "
            "with lines such as 'Iter 10: Train loss 2.122, ...'. Tables of metrics in CSV or "
            "JSON Lines cannot be imported"
        )
    return [with_mean_validation_loss(run) for run in runs]


def _read_limited(file: BinaryIO, label: str) -> bytes:
    """Read a stream, or raise UsageError if it exceeds the size limit."""
    data = file.read(MAX_LOG_BYTES + 1)
    if len(data) > MAX_LOG_BYTES:
        raise UsageError(f"{label} is larger than the limit of {MAX_LOG_BYTES >> 20} MiB")
    return data


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return _read_limited(file, str(path))


def _read_file(path: Path) -> Iterator[ImportedRun]:
    """Return the runs in one file."""
    return _parse_runs(_read_bytes(path), str(path), path.parent)


def _parse_runs(data: bytes, label: str, folder: Path | None = None) -> Iterator[ImportedRun]:
    """Detect the format of a file's contents, and return its runs. The file is in `folder`."""
    if tensorboard.is_event_file(data):
        return iter(tensorboard.parse_event_files([(label, data)]).values())
    text = decode_text(data, errors="replace")  # Only its numbers matter.
    document = _parse_json(text, label)
    if console.is_notebook(document):
        return console.parse_notebook_runs(document, label)
    if trainer_state.is_trainer_state(document):
        return trainer_state.parse_trainer_state(document, folder)
    return console.parse_console_runs(text, label)


def _parse_json(text: str, label: str) -> Any:
    """Return the JSON value that a text begins with, or None if it is not JSON.

    Raises:
        UsageError: The file's name says that it is JSON, but it is not.
    """
    has_json_suffix = label.endswith((".json", ".ipynb"))
    if not has_json_suffix and not text.lstrip().startswith("{"):
        return None
    try:
        return json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError) as error:
        if has_json_suffix:
            raise UsageError(f"{label} is not valid JSON: {error}") from error
        return None


def _read_folder(folder: Path) -> Iterator[ImportedRun]:
    """Yield the runs in a Trainer's states or, if there are none, one for each event folder."""
    state_name = trainer_state.FILE_NAME
    state_files = [*folder.glob(state_name), *folder.glob(f"checkpoint-*/{state_name}")]
    if state_files:
        yield from _merge_trainer_states(state_files)
        return
    paths = (path for path in folder.rglob(tensorboard.FILE_PATTERN) if path.name[0] != ".")
    files = ((str(path), _read_bytes(path)) for path in sorted(paths) if path.is_file())
    for run_folder, run in tensorboard.parse_event_files(files).items():
        run.name = "-".join(run_folder.parts[len(folder.parts) :])
        yield run


def _merge_trainer_states(state_files: list[Path]) -> list[ImportedRun]:
    """Return each run once, from its longest state. A reused folder has states of several runs."""
    runs: list[ImportedRun] = []
    owners: dict[str, ImportedRun] = {}
    for folder, run in _read_states_largest_first(state_files):
        owner = next((longer for longer in runs if _starts_with(longer, run)), run)
        if folder.match("checkpoint-*"):  # Only a checkpoint's own state says whose weights it has.
            owners[str(folder)] = owner
        if owner is run:
            run.name = folder.name
            runs.append(run)
    if len(runs) > 1:
        for run in runs:
            run.saved = {step: path for step, path in run.saved.items() if owners.get(path) is run}
    return runs


def _read_states_largest_first(state_files: list[Path]) -> Iterator[tuple[Path, ImportedRun]]:
    """Yield each state's folder and run. Skip states that a crash left half written.

    Raises:
        UsageError: No state could be read.
    """
    by_size = sorted(state_files, key=lambda path: path.stat().st_size, reverse=True)
    has_read_any = False
    for path in by_size:
        try:
            for run in _read_file(path):
                has_read_any = True
                yield path.parent, run
        except UsageError as error:
            if path == by_size[-1] and not has_read_any:
                raise
            warn(f"{error}. Using another trainer state instead")


def _starts_with(run: ImportedRun, prefix: ImportedRun) -> bool:
    """Return whether two runs have the same steps and values, as far as both go."""
    # The values are compared as text, so that NaN equals NaN.
    return all(
        first.step == second.step and repr(first.values) == repr(second.values)
        for first, second in zip(run.reports, prefix.reports, strict=False)
    )
