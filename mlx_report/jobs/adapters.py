"""From the paths that people give, to weights and the settings that they were trained with."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ..analysis.comparison import labels
from ..core.messages import UsageError, notify
from ..core.recipe import Recipe
from ..core.text_files import decode
from ..store.best import read_label
from ..store.checkpoints import newest_whole, read_manifest
from ..store.layout import (
    ADAPTER_CONFIG,
    BEST,
    CHECKPOINTS,
    HEADER,
    RUNS,
    WEIGHTS,
    is_of_version_0_1,
)
from ..store.ownership import numbered_files, owner_of
from ..store.run import Run
from ..store.search import NOT_SEARCHED, find_runs, locate, runs_in
from .shipping.destination import is_a_shipment
from .stored_paths import found_again

MODEL_CONFIG = "config.json"


@dataclass(frozen=True)
class Adapter:
    """Trained weights. `run` and `step` say where they came from, if one of our runs made them.

    Attributes:
        weights: A file with an `adapter_config.json` beside it, or a whole model's folder.
        settings: Those of the training, with paths as seen from here.
    """

    name: str
    weights: Path
    settings: dict[str, Any]
    run: Run | None = None
    step: int | None = None
    config: Path | None = None  # its `adapter_config.json`, if that beside it is another run's

    @property
    def is_whole_model(self) -> bool:
        return self.weights.is_dir()

    @property
    def path(self) -> Path:
        """What mlx-lm would be given, or else the numbered file."""
        return self.weights.parent if self.weights.name == WEIGHTS else self.weights


def find_adapters(paths: Sequence[str], *, numbered: bool = False) -> list[Adapter]:
    """Each run's best weights, and the adapters that no run made. Raises UsageError for none."""
    found: dict[Path, Adapter] = {}
    for path in map(locate, paths):
        if not (adapters := list(_adapters_at(path))):
            raise UsageError(f"{path} has no trained weights that mlx-lm can load")
        for adapter in adapters:
            for each in [adapter, *(_numbered(adapter) if numbered else ())]:
                found.setdefault(each.weights.resolve(), each)
    uses = Counter(each.name for each in found.values())
    return [replace(a, name=str(a.path)) if uses[a.name] > 1 else a for a in found.values()]


def _adapters_at(path: Path) -> Iterator[Adapter]:
    if path.is_file():
        yield _of_file(path)
    elif (path / MODEL_CONFIG).exists() and not (path / ADAPTER_CONFIG).exists():
        yield Adapter(path.resolve().name, path, {})
    elif not (runs := find_runs(path)) and (path / WEIGHTS).exists():
        yield _of_file(path / WEIGHTS)
    else:
        yield from filter(None, (of_run(run, name) for run, name in labels(runs).items()))
        for folder in _adapter_folders(path) if not (path / HEADER).exists() else ():
            if origin_of(folder) is None and not _is_of_a_run_of_version_0_1(folder):
                yield _of_file(folder / WEIGHTS)


def _adapter_folders(path: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(path):
        if {WEIGHTS, ADAPTER_CONFIG} <= set(files):
            folders.clear()
            if not is_a_shipment(Path(parent)):
                yield Path(parent)
        skipped = {RUNS, BEST, *NOT_SEARCHED}
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)


def _is_of_a_run_of_version_0_1(folder: Path) -> bool:
    """Version 0.1 recorded no owner, but left its own settings in the adapter's."""
    return bool(runs_in(folder)) and is_of_version_0_1(_read_settings(folder))


def of_run(run: Run, name: str) -> Adapter | None:
    """Its best weights or, if those were not kept or are the untrained ones, its last."""
    best, top = run.best, run.adapter_folder
    claim = owner_of(top / WEIGHTS)
    if best and best.path and best.step > 0:
        folder, step = best.path, best.step
    elif claim and claim.run == run.id:
        folder, step = top, claim.step
    elif checkpoint := newest_whole(run.path):
        folder, step = checkpoint, read_manifest(checkpoint)["step"]
    else:
        if run.summary.step and run.launcher:
            notify(f"{run.path} has no trained weights, and is left out")
        return None
    if not (folder / ADAPTER_CONFIG).exists() or not _read_settings(folder).get("model"):
        return None
    if best and step != best.step:
        why = "are the untrained ones" if best.path else "were not kept"
        notify(f"the best weights of {name} {why}, so those of step {step:,} stand in")
    return _adapter(name, folder / WEIGHTS, (run, step))


def _of_file(weights: Path) -> Adapter:
    name, number = weights.resolve().parent.name, weights.name.partition("_")[0]
    if weights.suffix != ".safetensors":
        raise UsageError(f"{weights} is neither a folder nor a .safetensors file")
    if weights.name != WEIGHTS:
        step = int(number) if number.isdecimal() else None
        name = f"{name} {weights.stem if step is None else f'@{step}'}"
        for run in (r for r in runs_in(weights.parent) if step in r.journals.history().saved):
            if step in numbered_files(run) and (best := of_run(run, name)):
                return _save_of(best, name, weights, step)
        return replace(_adapter(name, weights, None), step=step)
    origin = origin_of(weights.parent)
    if origin is not None:
        run, step = origin
        name = run.name if run.best and run.best.step == step else f"{run.name} @{step}"
    return _adapter(name, weights, origin)


def _numbered(adapter: Adapter) -> Iterator[Adapter]:
    """The saves along the way. Version 0.1 did not record which were a run's own."""
    run = adapter.run
    if run is not None and run.launcher is not None:
        saves = numbered_files(run)
    else:
        folder = run.adapter_folder if run else adapter.weights.parent
        paths = [] if adapter.is_whole_model else sorted(folder.glob(f"[0-9]*_{WEIGHTS}"))
        numbers = {path.name.partition("_")[0]: path for path in paths}
        saves = {int(number): path for number, path in numbers.items() if number.isdecimal()}
        adapter = replace(adapter, run=None)
    for step, path in saves.items():
        if step != adapter.step:
            yield _save_of(adapter, f"{adapter.name} @{step}", path, step)


def _save_of(adapter: Adapter, name: str, weights: Path, step: int | None) -> Adapter:
    """Another file of the same training."""
    config = adapter.config or adapter.weights.with_name(ADAPTER_CONFIG)
    return replace(adapter, name=name, weights=weights, step=step, config=config)


def _adapter(name: str, weights: Path, origin: tuple[Run, int] | None) -> Adapter:
    settings, (run, step) = _read_settings(weights.parent), origin or (None, None)
    top = run.adapter_folder if run else weights.parent
    began_in = run.environment.get("directory") if run else None
    settings = found_again(Recipe.of(settings), top, began_in).values
    return Adapter(name, weights, settings, run, step)


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    try:
        return msgspec.json.decode(decode(path.read_bytes()), type=dict[str, Any])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def origin_of(folder: Path) -> tuple[Run, int] | None:
    """The run and the step of the weights in an adapter folder, its `best`, or a run's own."""
    folder = folder.resolve()
    with contextlib.suppress(KeyError, OSError, ValueError):
        if folder.parent.name == CHECKPOINTS:
            return Run(folder.parent.parent), read_manifest(folder)["step"]
        if (label := read_label(folder)) is not None:
            inside = (folder.parent / HEADER).exists()
            runs = [Run(folder.parent)] if inside else runs_in(folder.parent)
            return next(((r, label.step) for r in runs if read_label(r.path / BEST) == label), None)
        if (claim := owner_of(folder / WEIGHTS)) is not None:
            return next(((run, claim.step) for run in runs_in(folder) if run.id == claim.run), None)
    return None
