"""From the paths that people give, to the weights that they mean."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlx_report.analysis.run_names import make_run_labels
from mlx_report.runs.layout import (
    ADAPTER_CONFIG_FILE,
    BEST_DIR,
    HEADER_FILE,
    MODEL_CONFIG_FILE,
    RUNS_DIR,
    WEIGHTS_FILE,
    is_export_folder,
    parse_weights_step,
)
from mlx_report.runs.migrations import was_saved_by_version_0_1
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import (
    SKIPPED_FOLDERS,
    list_runs_in_log_dir,
    resolve_run_path,
    search_runs,
)
from mlx_report.runs.weights import Weights, find_result_weights, identify_weights, iter_weights
from mlx_report.utils.messages import UsageError, warn

_TRIES = 5


def find_adapters(paths: Sequence[str], *, numbered: bool = False) -> list[Weights]:
    """Each run's best weights, and the adapters that no run made. Raises UsageError for none."""
    found: dict[Path, Weights] = {}
    for path in map(resolve_run_path, paths):
        adapters = list(_adapters_at(path))
        if not adapters:
            raise UsageError(f"{path} has no trained weights that mlx-lm can load")
        for adapter in adapters:
            for each in [adapter, *(_numbered(adapter) if numbered else ())]:
                found.setdefault(each.file.resolve(), each)
    uses = Counter(each.name for each in found.values())
    return [
        each.with_name(str(each.path)) if uses[each.name] > 1 else each for each in found.values()
    ]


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
    held = weights.snapshot(copy)
    warn(f"{weights.run.name} is still training. Its weights of step {weights.step:,} are taken")
    return held


def _adapters_at(path: Path) -> Iterator[Weights]:
    if path.is_file():
        yield _of_file(path)
    elif (path / MODEL_CONFIG_FILE).exists() and not (path / ADAPTER_CONFIG_FILE).exists():
        yield Weights.from_foreign_file(path).with_name(path.resolve().name)
    elif not (runs := search_runs(path, StoredRun)) and (path / WEIGHTS_FILE).exists():
        yield _of_file(path / WEIGHTS_FILE)
    else:
        yield from filter(None, (_of_run(run, name) for run, name in make_run_labels(runs).items()))
        for folder in _adapter_folders(path) if not (path / HEADER_FILE).exists() else ():
            weights = _of_file(folder / WEIGHTS_FILE)
            is_unclaimed = was_saved_by_version_0_1(folder) and list_runs_in_log_dir(folder)
            if weights.run is None and not is_unclaimed:
                yield weights


def _adapter_folders(path: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(path):
        if {WEIGHTS_FILE, ADAPTER_CONFIG_FILE} <= set(files):
            folders.clear()
            if not is_export_folder(Path(parent)):
                yield Path(parent)
        skipped = {RUNS_DIR, BEST_DIR, *SKIPPED_FOLDERS}
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)


def _of_run(run: StoredRun, name: str) -> Weights | None:
    weights = find_result_weights(run)
    if weights is None:
        if run.summary.step and run.launcher:
            warn(f"{run.path} has no trained weights, and is left out")
        return None
    if not weights.is_loadable_by_mlx_lm and run.recipe.training_mode != "pictures":
        if run.launcher:
            warn(f"{name} is left out: of mlx-vlm's weights, eval takes only those of SFT")
        return None
    if run.best and weights.kind != "best" and weights.step != run.best.step:
        why = "are the untrained ones" if run.best.path else "were not kept"
        warn(f"the best weights of {name} {why}, so those of step {weights.step:,} stand in")
    return weights.with_name(name)


def _of_file(file: Path) -> Weights:
    if file.suffix != ".safetensors":
        raise UsageError(f"{file} is neither a folder nor a .safetensors file")
    weights = identify_weights(file)
    name = weights.run.name if weights.run else file.resolve().parent.name
    if weights.step is not None and weights.kind != "best":
        return weights.with_name(f"{name} @{weights.step}")
    return weights.with_name(name if file.name == WEIGHTS_FILE else f"{name} {file.stem}")


def _numbered(adapter: Weights) -> Iterator[Weights]:
    """The saves along the way: those that its run has recorded, or else all in its folder."""
    run = adapter.run
    if run is not None and run.journals.history().saved:
        saves = list(iter_weights(run, lambda each: each.kind == "numbered"))
    else:
        folder = run.adapter_folder if run else adapter.file.parent
        files = (
            []
            if adapter.is_whole_model
            else filter(parse_weights_step, folder.glob(f"*_{WEIGHTS_FILE}"))
        )
        saves = [each for each in map(identify_weights, files) if each.run is None]
    for save in sorted(saves, key=lambda each: each.step or 0):
        if save.step != adapter.step:
            yield save.with_name(f"{adapter.name} @{save.step}")
