"""Saving and loading all that it takes to continue a run exactly."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.callbacks.protection.serialization import read_tree, write_tree
from mlx_report.runs.best import read_best_score
from mlx_report.runs.checkpoints import (
    BEST_WEIGHTS_FILE,
    MANIFEST_FILE,
    TRIAL_FILE,
    Trial,
    get_checkpoint_folder,
    is_file_intact,
    list_checkpoints,
    write_manifest,
)
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, BEST_DIR, WEIGHTS_FILE
from mlx_report.runs.migrations import is_manifest_of_version_0_1, upgrade_version_0_1_checkpoint
from mlx_report.utils.files import (
    atomic_file,
    atomic_path,
    link_or_copy,
    remove_path,
    sync_folder,
    write_bytes,
    write_json,
)
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import Group, all_gather, all_gather_bytes, broadcast, get_rank
from mlx_report.utils.weights import Arrays, load_arrays, save_arrays

_OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class TrainingState:
    """All ranks share the weights and the optimizer. `parts` are one rank's own, by name."""

    step: int
    weights: Arrays
    optimizer: dict[str, Any]
    parts: dict[str, Any]
    has_the_best_weights: bool = False
    trial: Trial | None = None


def save_checkpoint(
    run: Path, checkpoint: TrainingState, config: dict[str, Any] | None, job: Group | None
) -> None:
    """Add a checkpoint on rank 0's disk, with the best weights as they stand. A collective."""
    write_tree(own_parts := io.BytesIO(), checkpoint.parts)
    every_ranks_parts = (
        all_gather_bytes(own_parts.getvalue(), job) if job else [own_parts.getvalue()]
    )
    if job and get_rank(job) != 0:
        return
    folder = get_checkpoint_folder(run, checkpoint.step)
    # One stays, to stand in if the new one is damaged. The others go first, to leave room.
    for older in [each for each in list_checkpoints(run) if each != folder][:-1]:
        remove_path(older)
    with atomic_path(folder) as draft:
        if checkpoint.has_the_best_weights and (run / BEST_WEIGHTS_FILE).exists():
            link_or_copy(run / BEST_WEIGHTS_FILE, draft / WEIGHTS_FILE)
        else:
            save_arrays(draft / WEIGHTS_FILE, checkpoint.weights)
        with atomic_file(draft / _OPTIMIZER) as file:
            write_tree(file, checkpoint.optimizer)
        for rank, parts in enumerate(every_ranks_parts):
            write_bytes(draft / _parts_file(rank), parts)
        if checkpoint.trial is not None:
            write_json(draft / TRIAL_FILE, checkpoint.trial)
        if config:
            write_json(draft / ADAPTER_CONFIG_FILE, config)
        if (run / BEST_WEIGHTS_FILE).exists():
            link_or_copy(run / BEST_WEIGHTS_FILE, draft / BEST_WEIGHTS_FILE)
        write_manifest(draft, checkpoint.step)
        remove_path(folder)
    sync_folder(folder.parent)


def load_checkpoint(folder: Path | None, step: int, job: Group | None) -> TrainingState:
    """Rank 0 gives the folder. The others, which may not have its disk, give None."""

    def contents(name: str) -> bytes:
        data = (folder / name).read_bytes() if folder else b""
        return broadcast(data, job) if job else data

    def source(name: str) -> Any:
        return str(folder / name) if folder and not job else io.BytesIO(contents(name))

    weights, optimizer = load_arrays(source(WEIGHTS_FILE)), read_tree(source(_OPTIMIZER))
    if is_manifest_of_version_0_1(manifest := contents(MANIFEST_FILE)):
        return TrainingState(
            step,
            weights,
            *upgrade_version_0_1_checkpoint(optimizer, manifest, contents(ADAPTER_CONFIG_FILE)),
        )
    sources = [source(_parts_file(rank)) for rank in range(job.size() if job else 1)]
    return TrainingState(step, weights, optimizer, read_tree(sources[get_rank(job) if job else 0]))


@contextlib.contextmanager
def best_in_place(model: Any, folder: Path, job: Group | None) -> Iterator[int | None]:
    """Within this, the model has the best weights from rank 0's disk. A collective.

    Yields their step, or None if they were not kept.
    """
    from mlx.utils import tree_flatten

    saved = read_best_score(folder) if job is None or get_rank(job) == 0 else None
    step = -1 if saved is None else saved.step
    if (step := int(all_gather([step], job)[0, 0]) if job else step) < 0:
        yield None
        return
    source: Any = str(folder / WEIGHTS_FILE)
    if job:
        source = io.BytesIO(broadcast((folder / WEIGHTS_FILE).read_bytes() if saved else b"", job))
    best = load_arrays(source)
    latest = [(name, array) for name, array in tree_flatten(model.parameters()) if name in best]
    model.load_weights(list(best.items()), strict=False)
    try:
        yield step
    finally:
        model.load_weights(latest, strict=False)


def roll_back_to(folder: Path, best: BestWeights) -> None:
    """Put the run's files as they were at a checkpoint."""
    run, checkpoints = folder.parent.parent, list_checkpoints(folder.parent.parent)
    for leftover in [*run.rglob(".*.partial"), *checkpoints[checkpoints.index(folder) + 1 :]]:
        remove_path(leftover)
    now, then = read_best_score(best.folder), read_best_score(folder / BEST_DIR)
    if (folder / BEST_WEIGHTS_FILE).exists() and not is_file_intact(folder, BEST_WEIGHTS_FILE):
        warn(f"the best weights in {folder} are damaged; the next validation replaces them")
        if now == then:
            remove_path(best.folder / WEIGHTS_FILE)
        then = None
    if now != then:
        best.set_aside()
    if then is not None:
        link_or_copy(folder / BEST_WEIGHTS_FILE, best.folder / WEIGHTS_FILE)


def _parts_file(rank: int) -> str:
    return f"parts-{rank}.safetensors"
