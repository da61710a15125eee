"""Saving and loading checkpoints, which hold all that it takes to resume a run exactly."""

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

_OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The contents of a checkpoint.

    Attributes:
        step: The number of steps done.
        weights: The trained weights, which are the same on all ranks.
        optimizer: The optimizer's state, which is the same on all ranks.
        parts: This rank's own state by name, such as that of its random generators.
        has_best_weights: `weights` are the run's best weights, so their file can be shared.
        trial: The name and config by which a `Protector` finds the run again.
    """

    step: int
    weights: Arrays
    optimizer: dict[str, Any]
    parts: dict[str, Any]
    has_best_weights: bool = False
    trial: Trial | None = None


def save_checkpoint(
    run_folder: Path, state: TrainingState, config: dict[str, Any] | None, group: Group | None
) -> None:
    """Write a checkpoint atomically on rank 0's disk. Every rank must call this.

    It includes the best weights so far, and `config` as `adapter_config.json`. Of the older
    checkpoints, only the newest is kept.
    """
    buffer = io.BytesIO()
    write_tree(buffer, state.parts)
    parts_by_rank = all_gather_bytes(buffer.getvalue(), group) if group else [buffer.getvalue()]
    if group and get_rank(group) != 0:
        return
    folder = get_checkpoint_folder(run_folder, state.step)
    # One stays, in case the new one is damaged. The others are deleted first, to make room.
    older_folders = [path for path in list_checkpoints(run_folder) if path != folder]
    for older in older_folders[:-1]:
        remove_path(older)
    best_file = run_folder / BEST_WEIGHTS_FILE
    with atomic_path(folder) as draft:
        if state.has_best_weights and best_file.exists():
            link_or_copy(best_file, draft / WEIGHTS_FILE)
        else:
            save_arrays(draft / WEIGHTS_FILE, state.weights)
        with atomic_file(draft / _OPTIMIZER_FILE) as file:
            write_tree(file, state.optimizer)
        for rank, parts in enumerate(parts_by_rank):
            write_bytes(draft / _format_parts_file_name(rank), parts)
        if state.trial is not None:
            write_json(draft / TRIAL_FILE, state.trial)
        if config:
            write_json(draft / ADAPTER_CONFIG_FILE, config)
        if best_file.exists():
            link_or_copy(best_file, draft / BEST_WEIGHTS_FILE)
        write_manifest(draft, state.step)
        remove_path(folder)
    sync_folder(folder.parent)


def load_checkpoint(folder: Path | None, step: int, group: Group | None) -> TrainingState:
    """Read a checkpoint on rank 0, and send it to the other ranks. Every rank must call this.

    Only the step, the weights, the optimizer and `parts` are loaded.

    Args:
        folder: The checkpoint's folder. None on the other ranks, which may not share the disk.
        step: The checkpoint's step.
        group: The ranks, or None for a single process.
    """

    def read_bytes(name: str) -> bytes:
        data = (folder / name).read_bytes() if folder else b""
        return broadcast(data, group) if group else data

    def get_source(name: str) -> Any:
        """Return a file's path in a single process, and otherwise a buffer with its contents."""
        if folder and not group:
            return str(folder / name)
        return io.BytesIO(read_bytes(name))

    weights = load_arrays(get_source(WEIGHTS_FILE))
    optimizer = read_tree(get_source(_OPTIMIZER_FILE))
    manifest = read_bytes(MANIFEST_FILE)
    if is_manifest_of_version_0_1(manifest):
        adapter_config = read_bytes(ADAPTER_CONFIG_FILE)
        optimizer, parts = upgrade_version_0_1_checkpoint(optimizer, manifest, adapter_config)
    else:
        # Each rank needs only its own file, but has to take part in every broadcast.
        world_size = group.size() if group else 1
        sources = [get_source(_format_parts_file_name(rank)) for rank in range(world_size)]
        parts = read_tree(sources[get_rank(group) if group else 0])
    return TrainingState(step=step, weights=weights, optimizer=optimizer, parts=parts)


@contextlib.contextmanager
def swap_in_best_weights(model: Any, folder: Path, group: Group | None) -> Iterator[int | None]:
    """Load the best weights from rank 0's `folder` for the block. Every rank must call this.

    Yields:
        Their step, or None if there are none, in which case the model is unchanged.
    """
    from mlx.utils import tree_flatten

    is_rank_zero = group is None or get_rank(group) == 0
    best_score = read_best_score(folder) if is_rank_zero else None
    step = -1 if best_score is None else best_score.step
    if group:
        step = int(all_gather([step], group)[0, 0])
    if step < 0:
        yield None
        return
    source: Any = str(folder / WEIGHTS_FILE)
    if group:
        data = (folder / WEIGHTS_FILE).read_bytes() if best_score else b""
        source = io.BytesIO(broadcast(data, group))
    best = load_arrays(source)
    latest = [(name, array) for name, array in tree_flatten(model.parameters()) if name in best]
    model.load_weights(list(best.items()), strict=False)
    try:
        yield step
    finally:
        model.load_weights(latest, strict=False)


def roll_back_files(
    checkpoint: Path, best_weights: BestWeights, *, kept_step: int | None = None
) -> None:
    """Delete later checkpoints and partial files, and restore the checkpoint's best weights.

    Best weights from after the checkpoint are moved aside, and damaged ones are deleted. Those of
    `kept_step` stay, even if they were saved after the checkpoint.
    """
    run_folder = checkpoint.parent.parent
    checkpoints = list_checkpoints(run_folder)
    later_checkpoints = checkpoints[checkpoints.index(checkpoint) + 1 :]
    for leftover in [*run_folder.rglob(".*.partial"), *later_checkpoints]:
        remove_path(leftover)

    current_best = read_best_score(best_weights.folder)
    checkpoint_best = read_best_score(checkpoint / BEST_DIR)
    if current_best and current_best != checkpoint_best and current_best.step == kept_step:
        return
    best_file = checkpoint / BEST_WEIGHTS_FILE
    if best_file.exists() and not is_file_intact(checkpoint, BEST_WEIGHTS_FILE):
        warn(f"the best weights in {checkpoint} are damaged; the next validation replaces them")
        if current_best == checkpoint_best:
            remove_path(best_weights.folder / WEIGHTS_FILE)
        checkpoint_best = None
    if current_best != checkpoint_best:
        best_weights.move_aside()
    if checkpoint_best is not None:
        link_or_copy(best_file, best_weights.folder / WEIGHTS_FILE)


def _format_parts_file_name(rank: int) -> str:
    return f"parts-{rank}.safetensors"
