"""All that we assume of how mlx-vlm holds its rows, and takes the loss of one."""

import copy
from collections.abc import Sequence
from typing import Any

from ..core.messages import UsageError
from ..core.ranks import get_world_size


class VlmPictures:
    """Raises UsageError if the training is of a kind that cannot be measured so."""

    def __init__(self, trainer: Any, algorithm: str) -> None:
        if algorithm != "sft" or get_world_size() > 1:
            raise UsageError("mlx-vlm's runs have one only for SFT on one machine")
        if not trainer.eval_dataset:
            raise UsageError("there is no validation set")
        self._trainer, self._dataset = trainer, trainer.eval_dataset._data
        if not hasattr(self._dataset, "image_feature"):
            raise UsageError("the model sees no pictures. `mlx_report.lora` judges language models")
        self.held_out: Sequence[Any] = self._dataset.dataset
        self.training: Sequence[Any] = trainer.train_dataset._data.dataset

    def picture_of(self, row: Any) -> dict[str, Any]:
        keys = (self._dataset.image_feature, "images", "image")
        return {key: row[key] for key in keys if row.get(key) not in (None, [])}

    def loss(self, row: Any) -> tuple[float, int]:
        alone, model, task = copy.copy(self._dataset), self._trainer.model, self._trainer.task
        alone.dataset, was_training = [row], model.training
        model.eval()
        try:
            mean, figures = task.objective(model, next(task.batches(alone, batch_size=1)))
            return float(mean * figures["weight"]), int(figures["weight"])
        finally:
            model.train(was_training)
