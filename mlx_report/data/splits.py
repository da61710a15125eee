"""The splits of a training's data, read again after it."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.data.answer_separators import holds_text, set_answer_separators
from mlx_report.data.leaks import INDEX, WHOLE, RowHashes, hash_source
from mlx_report.data.rows import Row
from mlx_report.integrations.base_model import is_valid_hub_name
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import TrainingConfig

_SAMPLED_ROWS = 5000


class NoHeldOutDataError(UsageError):
    """There is nothing to score on, as opposed to something that cannot be read."""


def read_split(training_config: TrainingConfig, split: str, tokenizer: Any) -> SplitSource | None:
    """None if there is no such split. Raises UsageError if it cannot be read."""
    source = _read(training_config, split, tokenizer)
    if source is not None:
        training = (
            _training_rows(training_config) if split != "train" and holds_text(source) else []
        )
        set_answer_separators([*training, source], training_config.answer_after, tokenizer)
    return source


def _training_rows(training_config: TrainingConfig) -> list[SplitSource]:
    with contextlib.suppress(UsageError):
        return list(filter(None, [_read(training_config, "train", None)]))
    return []


def _read(training_config: TrainingConfig, split: str, tokenizer: Any) -> SplitSource | None:
    settings = {name: value for name, value in training_config.values.items() if value is not None}
    if not (training_config.hf_dataset or training_config.data):
        return None
    if mlx_lm_data.is_local(settings):
        path = Path(training_config.data)
        path = path / f"{split}.jsonl" if path.is_dir() else path
        source = mlx_lm_data.read_file(path, tokenizer, settings) if path.is_file() else None
        return source if source and source.rows else None
    if not (
        training_config.hf_dataset
        or ("/" in training_config.data and is_valid_hub_name(training_config.data))
    ):
        return None
    try:
        source = mlx_lm_data.load_from_hub(settings, tokenizer)[split]
    except (ImportError, UsageError) as error:
        raise NoHeldOutDataError(
            f"{training_config.data} is not on disk, and {error}. Give --data"
        ) from error
    return source if len(source.rows) else None


def sample_training_rows(training: SplitSource, table: RowHashes | None = None) -> list[Row]:
    """Its rows with a prompt and an answer, in an order that follows from their content.

    Args:
        table: The hashes of its rows, one for each, if they are at hand.
    """
    table = hash_source(training) if table is None else table
    firsts = np.unique(table[:, WHOLE], return_index=True)[1][:_SAMPLED_ROWS]
    rows = (Row.from_source(training, index) for index in table[firsts, INDEX].tolist())
    return [row for row in rows if row.has_prompt_and_answer and not row.has_null_prompt]
