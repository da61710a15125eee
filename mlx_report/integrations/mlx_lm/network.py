"""A language model that a trainer is about to train."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mlx_report.integrations.patching import patched


class Network:
    """Make it before gradient checkpointing is turned on, which changes the layers' class."""

    def __init__(self, model: Any) -> None:
        self.model, self._layer = model, type(model.layers[0])
        self._plain_call = self._layer.__call__

    def without_checkpointing(self) -> contextlib.AbstractContextManager[None]:
        return patched(self._layer, __call__=self._plain_call)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout, and without gradient checkpointing, which no cache gets through."""
        was_training = self.model.training
        self.model.eval()
        try:
            with self.without_checkpointing():
                yield
        finally:
            self.model.train(was_training)
