"""mlx-lm's batch order, with a place in it that can be saved and found again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .insides import Training


class Batches:
    """The shuffle and the validation subsets all draw from NumPy's one global generator."""

    def __init__(self, training: Training) -> None:
        self.per_epoch = max(len(training.train_set) // training.args.batch_size, 1)
        self._stock = training.batches(training.train_set, loop=True)
        self._before_shuffle = self._before_batch = np.random.get_state()
        self._last_drawn = -1

    def draw(self, step: int) -> Any:
        """The batch that follows `step` iterations."""
        self._before_batch, self._last_drawn = np.random.get_state(), step
        if step % self.per_epoch == 0:
            self._before_shuffle = self._before_batch
        return next(self._stock)

    def place(self, step: int) -> dict[str, Any]:
        """The place after `step` iterations, even if the next batch has been drawn."""
        now = self._before_batch if step == self._last_drawn else np.random.get_state()
        return {"shuffle": _plain(self._before_shuffle), "now": _plain(now)}

    def seek(self, step: int, place: dict[str, Any]) -> None:
        np.random.set_state(tuple(place["shuffle"]))
        self._before_shuffle = np.random.get_state()
        for _ in range(step % self.per_epoch):
            next(self._stock)
        np.random.set_state(tuple(place["now"]))


@contextlib.contextmanager
def numpy_untouched() -> Iterator[None]:
    """Leave the global generator as it was, and so the order of the training data."""
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


def _plain(state: Any) -> list[Any]:
    return [part.tolist() if isinstance(part, np.ndarray) else part for part in state]
