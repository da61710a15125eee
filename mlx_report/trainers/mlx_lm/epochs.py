"""`--epochs`, as the number of steps that mlx-lm counts in."""

import math
from pathlib import Path

from mlx_report.core.text_files import TextLines
from mlx_report.trainers.mlx_lm import data as mlx_lm_data
from mlx_report.trainers.mlx_lm.settings import LoraRecipe


def with_iters(settings: LoraRecipe) -> LoraRecipe:
    """An epoch is the whole batches of the training set, since mlx-lm drops the last part."""
    if settings.epochs is None:
        return settings
    if mlx_lm_data.is_local(settings.values):
        rows = sum(1 for _ in TextLines(Path(settings.data, "train.jsonl")))
    else:
        rows = len(mlx_lm_data.load_from_hub(settings.for_mlx_lm(), None)["train"].rows)
    # Rounded first, or 0.1 of 30 batches would be 4.
    iters = math.ceil(round(settings.epochs * (rows // settings.batch_size), 6))
    return settings.changed(iters=iters)
