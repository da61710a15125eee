"""Finding the weights to evaluate, from the paths that a user gives."""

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
from mlx_report.runs.peft_config import PEFT_WEIGHTS_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import (
    SKIPPED_FOLDERS,
    list_runs_in_log_dir,
    resolve_run_path,
    search_runs,
)
from mlx_report.runs.weights import Weights, find_result_weights, identify_weights, iter_weights
from mlx_report.utils.messages import UsageError, warn

_SNAPSHOT_ATTEMPTS = 5


def find_weights_to_evaluate(paths: Sequence[str], *, numbered: bool = False) -> list[Weights]:
    """Find each run's best weights under the paths, and any other adapters or whole models.

    Args:
        numbered: Also return their intermediate checkpoints.

    Raises:
        UsageError: A path has no weights.
    """
    by_file: dict[Path, Weights] = {}
    for path in map(resolve_run_path, paths):
        adapters = list(_find_under(path))
        if not adapters and (path / PEFT_WEIGHTS_FILE).exists():
            adapters = [_load_named_file(path / PEFT_WEIGHTS_FILE)]
        if not adapters:
            raise UsageError(f"{path} has no trained weights that mlx-lm can load")
        for adapter in adapters:
            by_file.setdefault(adapter.file.resolve(), adapter)
            if numbered:
                for checkpoint in find_intermediate_checkpoints(adapter):
                    by_file.setdefault(checkpoint.file.resolve(), checkpoint)

    name_counts = Counter(weights.name for weights in by_file.values())
    return [
        weights if name_counts[weights.name] == 1 else weights.with_name(str(weights.path))
        for weights in by_file.values()
    ]


@contextlib.contextmanager
def snapshot_weights(find: Callable[[], list[Weights]]) -> Iterator[list[Weights]]:
    """Yield the weights that `find` returns, safe from being overwritten by a live run."""
    with tempfile.TemporaryDirectory() as folder:
        for attempts_left in reversed(range(_SNAPSHOT_ATTEMPTS)):
            adapters = find()
            try:
                snapshots = [
                    _snapshot_if_training(weights, Path(folder, f"{index}.safetensors"))
                    for index, weights in enumerate(adapters)
                ]
                break
            except (FileNotFoundError, UsageError):  # The run has just saved new weights.
                if not attempts_left:
                    raise
        yield snapshots


def _snapshot_if_training(weights: Weights, copy: Path) -> Weights:
    if weights.run is None or weights.run.status != "running":
        return weights
    snapshot = weights.snapshot(copy)
    warn(f"{weights.run.name} is still training; using its weights from step {weights.step:,}")
    return snapshot


def _find_under(path: Path) -> Iterator[Weights]:
    """Yield the weights that a path names: a file, a whole model, or the runs below a folder."""
    if path.is_file():
        yield _load_named_file(path)
        return
    if (path / MODEL_CONFIG_FILE).exists() and not (path / ADAPTER_CONFIG_FILE).exists():
        yield Weights.from_foreign_file(path).with_name(path.resolve().name)
        return
    runs = search_runs(path, StoredRun)
    if not runs and (path / WEIGHTS_FILE).exists():
        yield _load_named_file(path / WEIGHTS_FILE)
        return

    for run, name in make_run_labels(runs).items():
        weights = _find_run_weights(run, name)
        if weights is not None:
            yield weights
    if not (path / HEADER_FILE).exists():
        for weights in _find_adapters_without_runs(path):
            # A library such as mlx-tune saves its own copy beside our run, with no base model.
            if not runs or weights.training_config.model:
                yield weights


def _find_adapters_without_runs(path: Path) -> Iterator[Weights]:
    """Yield the adapters below a folder that were trained without mlx-report."""
    for folder in _walk_adapter_folders(path):
        weights = _load_named_file(folder / WEIGHTS_FILE)
        # Version 0.1 did not record which run saved a folder's weights.
        is_from_an_old_run = was_saved_by_version_0_1(folder) and list_runs_in_log_dir(folder)
        if weights.run is None and not is_from_an_old_run:
            yield weights


def _walk_adapter_folders(path: Path) -> Iterator[Path]:
    """Yield the adapter folders below a path, except exports and those inside a run."""
    skipped = {RUNS_DIR, BEST_DIR, *SKIPPED_FOLDERS}
    for parent, folders, files in os.walk(path):
        if WEIGHTS_FILE in files and ADAPTER_CONFIG_FILE in files:
            folders.clear()
            if not is_export_folder(Path(parent)):
                yield Path(parent)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)


def _find_run_weights(run: StoredRun, name: str) -> Weights | None:
    """Return a run's best weights, or its last. Warn if it has none that can be evaluated."""
    weights = find_result_weights(run)
    if weights is None:
        if run.summary.step and run.launcher:
            warn(f"skipping {run.path}: it has no trained weights")
        return None
    if not weights.is_loadable_by_mlx_lm and run.training_config.training_mode != "pictures":
        if run.launcher:
            warn(f"skipping {name}: for mlx-vlm runs, eval supports only SFT")
        return None
    if run.best and weights.kind != "best" and weights.step != run.best.step:
        reason = "are those from before training" if run.best.path else "were not saved"
        warn(
            f"the best weights of {name} {reason}; using the weights from step {weights.step:,} "
            "instead"
        )
    return weights.with_name(name)


def _load_named_file(file: Path) -> Weights:
    """Identify a weights file, and name it after its run or its folder."""
    if file.suffix != ".safetensors":
        raise UsageError(f"{file} is neither a folder nor a .safetensors file")
    weights = identify_weights(file)
    name = weights.run.name if weights.run else file.resolve().parent.name
    if weights.step is not None and weights.kind != "best":
        name = f"{name} @{weights.step}"
    elif weights.path == file:
        name = f"{name} {file.stem}"
    return weights.with_name(name)


def find_intermediate_checkpoints(adapter: Weights) -> Iterator[Weights]:
    """Yield the checkpoints that the adapter's run recorded, or else all those in its folder."""
    run = adapter.run
    if adapter.is_whole_model:
        return
    if run is not None and run.journals.history().saved:
        checkpoints = list(iter_weights(run, lambda weights: weights.kind == "numbered"))
    else:
        folder = run.adapter_folder if run else adapter.file.parent
        files = [file for file in folder.glob(f"*_{WEIGHTS_FILE}") if parse_weights_step(file)]
        checkpoints = [weights for weights in map(identify_weights, files) if weights.run is None]
    for checkpoint in sorted(checkpoints, key=lambda weights: weights.step or 0):
        if checkpoint.step != adapter.step:
            yield checkpoint.with_name(f"{adapter.name} @{checkpoint.step}")
