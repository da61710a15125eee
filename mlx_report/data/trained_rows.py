"""Which rows some weights were trained on, though the files may have changed since."""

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
    """Hashes of local data for the run's config, which tell edited files from moved ones."""
    hashes = {}
    for split in ("train", "valid") if folder else ():
        path = Path(folder, f"{split}.jsonl")
        if path.is_file():
            with path.open("rb") as file:
                hashes[split] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return hashes


def load_trained_rows(adapters: Sequence[Weights], held_out: str | None) -> TrainedRows:
    """Of all the adapters together. `held_out` is the data that the user has named, if any.

    Raises:
        NoHeldOutData: A run has no record of its rows, and its files have changed.
    """
    tables: dict[int, RowHashes] = {}
    unrecorded, is_on_record = {}, True
    for weights in adapters:
        recorded = read_trained_rows(weights.run.path) if weights.run else TrainedRows([], False)
        tables |= {hash(table.tobytes()): table for table in recorded.tables}
        if recorded.tables:
            is_on_record &= recorded.is_on_record
            # An older record finds fewer leaks than the file that it was made from.
            if has_only_exact_hashes(recorded.tables[0]) and _is_unchanged(weights.training_config):
                unrecorded[hash_json(weights.training_config.values_with_role(Role.EXAMPLES))] = (
                    weights.training_config
                )
        else:
            is_on_record &= _has_its_training_file(weights, held_out)
            training_config = weights.training_config
            if (
                not (training_config.hf_dataset or training_config.data)
                and held_out
                and Path(held_out).is_dir()
            ):
                training_config = training_config.with_changes(data=held_out)
            unrecorded[hash_json(training_config.values_with_role(Role.EXAMPLES))] = training_config
    for training_config in unrecorded.values():
        with contextlib.suppress(UsageError):  # They may be of another kind, or gone.
            if source := read_split(training_config, "train", None):
                table = hash_source(source, with_earlier_turns=True)
                tables[hash(table.tobytes())] = table
    return TrainedRows(list(tables.values()), is_on_record)


def _is_unchanged(training_config: TrainingConfig) -> bool:
    recorded = (training_config.data_fingerprint or {}).get("train")
    return recorded is not None and recorded == compute_data_fingerprint(training_config.data).get(
        "train"
    )


def _has_its_training_file(weights: Weights, held_out: str | None) -> bool:
    training_config = weights.training_config
    then = (training_config.data_fingerprint or {}).get("train")
    now = compute_data_fingerprint(training_config.data).get("train") if then else None
    is_beside_it = (
        Path(held_out or training_config.data)
        .resolve()
        .is_relative_to(Path(training_config.data).resolve())
    )
    if now and now != then and is_beside_it:
        raise NoHeldOutDataError(
            f"{training_config.data}/train.jsonl has changed since {weights.name} was trained, and that run "
            "has no record of its rows. Restore the file, or name other rows with --data"
        )
    return now is not None and now == then
