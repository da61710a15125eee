"""Load a split of a run's data again, for evaluation after training."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.data.answer_separators import has_text_rows, set_answer_separators
from mlx_report.data.leaks import INDEX, WHOLE, RowHashes, hash_source
from mlx_report.data.rows import Row, is_replayed
from mlx_report.integrations.base_model import is_valid_hub_name
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import TrainingConfig

_MAX_SAMPLED_ROWS = 5000


class NoHeldOutDataError(UsageError):
    """There are no rows to evaluate on. Rows that cannot be read raise a plain UsageError."""


def read_split(training_config: TrainingConfig, split: str, tokenizer: Any) -> SplitSource | None:
    """Load a split and detect the answer separator of its `text` rows.

    Returns:
        The split, or None if it is missing or empty.

    Raises:
        UsageError: The split cannot be read.
    """
    source = _load_split(training_config, split, tokenizer)
    if source is None:
        return None
    sources = [source]
    if split != "train" and has_text_rows(source):
        # The training rows decide on the separator, if they can still be read.
        with contextlib.suppress(UsageError):
            training = _load_split(training_config, "train", None)
            if training:
                sources = [training, source]
    set_answer_separators(sources, training_config.answer_after, tokenizer)
    return source


def _load_split(training_config: TrainingConfig, split: str, tokenizer: Any) -> SplitSource | None:
    """Load a split from disk or from the Hub, or return None if it is missing or empty."""
    settings = {name: value for name, value in training_config.values.items() if value is not None}
    data = training_config.data
    if not (training_config.hf_dataset or data):
        return None
    if mlx_lm_data.is_local(settings):
        path = Path(data)
        if path.is_dir():
            path /= f"{split}.jsonl"
        if not path.is_file():
            return None
        source = mlx_lm_data.read_file(path, tokenizer, settings)
        return source if source.rows else None
    is_on_hub = training_config.hf_dataset or ("/" in data and is_valid_hub_name(data))
    if not is_on_hub:
        return None
    try:
        source = mlx_lm_data.load_from_hub(settings, tokenizer)[split]
    except (ImportError, UsageError) as error:
        raise NoHeldOutDataError(f"{data} is not on disk, and {error}. Pass --data") from error
    return source if len(source.rows) else None


def sample_training_rows(training: SplitSource, table: RowHashes | None = None) -> list[Row]:
    """Return a bounded sample of distinct rows that have a prompt and an answer.

    The choice and its order depend only on the rows' content. Replayed rows are excluded.

    Args:
        table: The hashes of the rows, one for each, if they are already computed.
    """
    if table is None:
        table = hash_source(training)
    table = table[[not is_replayed(training.rows[index]) for index in table[:, INDEX].tolist()]]
    first_indices = np.unique(table[:, WHOLE], return_index=True)[1][:_MAX_SAMPLED_ROWS]
    rows = (Row.from_source(training, index) for index in table[first_indices, INDEX].tolist())
    return [row for row in rows if row.has_prompt_and_answer and not row.has_null_prompt]
