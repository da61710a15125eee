"""From the paths that people give, to the weights that they mean."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlx_report.analysis.run_names import make_run_labels
from mlx_report.runs.layout import (
    ADAPTER_CONFIG,
    BEST,
    HEADER,
    MODEL_CONFIG,
    RUNS,
    WEIGHTS,
    is_a_shipment,
    step_in_name,
)
from mlx_report.runs.migrations import was_saved_by_version_0_1
from mlx_report.runs.run import Run
from mlx_report.runs.search import NOT_SEARCHED, locate, runs_below, runs_in
from mlx_report.runs.weights import Weights, identify, result_of, weights_of
from mlx_report.utils.messages import UsageError, warn

_TRIES = 5


def find_adapters(paths: Sequence[str], *, numbered: bool = False) -> list[Weights]:
    """Each run's best weights, and the adapters that no run made. Raises UsageError for none."""
    found: dict[Path, Weights] = {}
    for path in map(locate, paths):
        adapters = list(_adapters_at(path))
        if not adapters:
            raise UsageError(f"{path} has no trained weights that mlx-lm can load")
        for adapter in adapters:
            for each in [adapter, *(_numbered(adapter) if numbered else ())]:
                found.setdefault(each.file.resolve(), each)
    uses = Counter(each.name for each in found.values())
    return [each.named(str(each.path)) if uses[each.name] > 1 else each for each in found.values()]


@contextlib.contextmanager
def snapshot_weights(find: Callable[[], list[Weights]]) -> Iterator[list[Weights]]:
    """What `find` gives. Within this, a run that is still training cannot replace its files."""
    with tempfile.TemporaryDirectory() as folder:
        for tries_left in reversed(range(_TRIES)):
            found = find()
            try:
                held = [
                    _held(each, Path(folder, f"{n}.safetensors")) for n, each in enumerate(found)
                ]
                break
            except (FileNotFoundError, UsageError):  # It has saved in this very moment.
                if not tries_left:
                    raise
        yield held


def _held(weights: Weights, copy: Path) -> Weights:
    if weights.run is None or weights.run.status != "running":
        return weights
    held = weights.held(copy)
    warn(f"{weights.run.name} is still training. Its weights of step {weights.step:,} are taken")
    return held


def _adapters_at(path: Path) -> Iterator[Weights]:
    if path.is_file():
        yield _of_file(path)
    elif (path / MODEL_CONFIG).exists() and not (path / ADAPTER_CONFIG).exists():
        yield Weights.foreign(path).named(path.resolve().name)
    elif not (runs := runs_below(path, Run)) and (path / WEIGHTS).exists():
        yield _of_file(path / WEIGHTS)
    else:
        yield from filter(None, (_of_run(run, name) for run, name in make_run_labels(runs).items()))
        for folder in _adapter_folders(path) if not (path / HEADER).exists() else ():
            weights = _of_file(folder / WEIGHTS)
            is_unclaimed = was_saved_by_version_0_1(folder) and runs_in(folder)
            if weights.run is None and not is_unclaimed:
                yield weights


def _adapter_folders(path: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(path):
        if {WEIGHTS, ADAPTER_CONFIG} <= set(files):
            folders.clear()
            if not is_a_shipment(Path(parent)):
                yield Path(parent)
        skipped = {RUNS, BEST, *NOT_SEARCHED}
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)


def _of_run(run: Run, name: str) -> Weights | None:
    weights = result_of(run)
    if weights is None:
        if run.summary.step and run.launcher:
            warn(f"{run.path} has no trained weights, and is left out")
        return None
    if not weights.fits_mlx_lm and run.recipe.training_mode != "pictures":
        if run.launcher:
            warn(f"{name} is left out: of mlx-vlm's weights, eval takes only those of SFT")
        return None
    if run.best and weights.kind != "best" and weights.step != run.best.step:
        why = "are the untrained ones" if run.best.path else "were not kept"
        warn(f"the best weights of {name} {why}, so those of step {weights.step:,} stand in")
    return weights.named(name)


def _of_file(file: Path) -> Weights:
    if file.suffix != ".safetensors":
        raise UsageError(f"{file} is neither a folder nor a .safetensors file")
    weights = identify(file)
    name = weights.run.name if weights.run else file.resolve().parent.name
    if weights.step is not None and weights.kind != "best":
        return weights.named(f"{name} @{weights.step}")
    return weights.named(name if file.name == WEIGHTS else f"{name} {file.stem}")


def _numbered(adapter: Weights) -> Iterator[Weights]:
    """The saves along the way: those that its run has recorded, or else all in its folder."""
    run = adapter.run
    if run is not None and run.journals.history().saved:
        saves = list(weights_of(run, lambda each: each.kind == "numbered"))
    else:
        folder = run.adapter_folder if run else adapter.file.parent
        files = [] if adapter.is_whole_model else filter(step_in_name, folder.glob(f"*_{WEIGHTS}"))
        saves = [each for each in map(identify, files) if each.run is None]
    for save in sorted(saves, key=lambda each: each.step or 0):
        if save.step != adapter.step:
            yield save.named(f"{adapter.name} @{save.step}")
