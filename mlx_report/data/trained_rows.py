"""Recover the rows that adapters were trained on, even if the data files have changed since."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

from mlx_report.data.leaks import RowHashes, hash_source
from mlx_report.data.splits import NoHeldOutDataError, read_split
from mlx_report.runs.migrations import has_only_exact_hashes
from mlx_report.runs.trained_rows import TrainedRows, read_trained_rows
from mlx_report.runs.weights import Weights
from mlx_report.utils.config import hash_json
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import Role, TrainingConfig


def compute_data_fingerprint(folder: str) -> dict[str, str]:
    """Hash a folder's train and valid files, so that edited files can be told from moved ones."""
    if not folder:
        return {}
    hashes = {}
    for split in ("train", "valid"):
        path = Path(folder, f"{split}.jsonl")
        if path.is_file():
            with path.open("rb") as file:
                hashes[split] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return hashes


def load_trained_rows(adapters: Sequence[Weights], held_out: str | None) -> TrainedRows:
    """Load the hashes of all the rows that any of the adapters was trained on.

    They come from each run's record, or else from its training file as it is now.

    Args:
        held_out: The data that the user has named for evaluation, if any.

    Raises:
        NoHeldOutDataError: A run has no record of its rows, and its files have changed.
    """
    tables: dict[int, RowHashes] = {}
    configs_to_read = {}
    is_on_record = True
    for weights in adapters:
        config = weights.training_config
        recorded = read_trained_rows(weights.run.path) if weights.run else None
        if recorded is not None and recorded.tables:
            tables |= {hash(table.tobytes()): table for table in recorded.tables}
            is_on_record &= recorded.is_on_record
            # An older record finds fewer leaks than the file that it was made from.
            is_old_record = has_only_exact_hashes(recorded.tables[0])
            should_read_file = is_old_record and is_training_file_unchanged(config)
        else:
            is_on_record &= _verify_training_file(weights, held_out)
            should_read_file = True
            if not (config.hf_dataset or config.data) and held_out and Path(held_out).is_dir():
                config = config.with_changes(data=held_out)
        if should_read_file:
            configs_to_read[hash_json(config.values_with_role(Role.EXAMPLES))] = config
    for config in configs_to_read.values():
        with contextlib.suppress(UsageError):  # The file may be gone, or hold other kinds of rows.
            source = read_split(config, "train", None)
            if source:
                table = hash_source(source, with_earlier_turns=True)
                tables[hash(table.tobytes())] = table
    return TrainedRows(list(tables.values()), is_on_record)


def is_training_file_unchanged(config: TrainingConfig) -> bool:
    """Return whether the config's data folder has the training file that its run recorded."""
    recorded = (config.data_fingerprint or {}).get("train")
    return recorded is not None and recorded == compute_data_fingerprint(config.data).get("train")


def _verify_training_file(weights: Weights, held_out: str | None) -> bool:
    """Return whether the training file still has the hash that the run recorded.

    Raises:
        NoHeldOutDataError: It has changed, and the held-out rows come from the same folder.
    """
    config = weights.training_config
    recorded = (config.data_fingerprint or {}).get("train")
    current = compute_data_fingerprint(config.data).get("train") if recorded else None
    held_out_path = Path(held_out or config.data).resolve()
    is_in_data_folder = held_out_path.is_relative_to(Path(config.data).resolve())
    if current and current != recorded and is_in_data_folder:
        raise NoHeldOutDataError(
            f"{config.data}/train.jsonl has changed since {weights.name} was trained, and that "
            "run has no record of its rows. Restore the file, or choose other rows with --data"
        )
    return current is not None and current == recorded
