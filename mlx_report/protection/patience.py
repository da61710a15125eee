"""Counting the validations since the last improvement."""

import math
from typing import Any

from mlx_report.core.callback import StopTraining
from mlx_report.core.formatting import counted
from mlx_report.core.objective import Objective


class Patience:
    """Runs out after `patience` validations in a row that do not beat `best` by `min_delta`."""

    def __init__(self, patience: float, min_delta: float = 0.0) -> None:
        if not (patience >= 1 and min_delta >= 0):
            raise ValueError("patience must be at least 1, and min_delta at least 0")
        self.patience, self.min_delta = patience, min_delta
        self.reset()

    def reset(self) -> None:
        """Forget all validations."""
        self.best, self.waited = math.inf, 0  # Not finite, so any value improves on it.

    def count(self, objective: Objective, value: float) -> None:
        """Take a validation's result."""
        if objective.improves(value, self.best, self.min_delta):
            self.best, self.waited = value, 0
        else:
            self.waited += 1

    @property
    def is_exhausted(self) -> bool:
        return self.waited >= self.patience

    def stop_if_exhausted(self) -> None:
        """Raise `StopTraining` if patience has run out."""
        if self.is_exhausted:
            raise StopTraining(f"no improvement in {counted(self.waited, 'validation')}")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to keep."""
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.best, self.waited = state["best"], state["waited"]
