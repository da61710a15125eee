"""mlx-lm's batch order, with a place in it that can be saved and found again."""

import contextlib
import itertools
import time
from typing import Any

import numpy as np

from mlx_report.integrations.mlx_lm.training import TrainCall, has_targets
from mlx_report.utils.formatting import format_ranges
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import all_gather, get_rank, get_world_size

_SECONDS_AHEAD = 30


class Batches:
    """The shuffle and the validation subsets all draw from NumPy's one global generator.

    Attributes:
        rows: The numbers of this rank's rows in the latest batch.
    """

    def __init__(self, training: TrainCall) -> None:
        self.per_epoch = max(len(training.train_set) // training.args.batch_size, 1)
        self.rows: list[int] = []
        self.source, self._training = training.sources["train"], training
        self._stock = training.batches("train", loop=True, drawn=self.rows)
        self._drawn, self._shuffle = 0, np.random.get_state()
        self._place_of_step: tuple[int, dict[str, Any]] | None = None
        self._is_job, self._has_passed_over = get_world_size() > 1, False

    @property
    def epochs(self) -> float:
        return self._drawn / self.per_epoch

    def draw(self, step: int) -> Any:
        """The batch that follows `step` iterations.

        One with nothing to learn is passed over, since its loss of 0/0 would spoil the weights.

        Raises:
            UsageError: A row cannot be tokenized, or no batch has anything to learn.
        """
        self._place_of_step = step, self._place()
        for _ in range(2 * self.per_epoch):  # That is sure to hold a whole epoch.
            batch = self._next()
            useful = has_targets(batch)
            if all_gather([useful]).all() if self._is_job else useful:
                return batch
            if not useful and not self._has_passed_over:
                self._has_passed_over = True
                where = f"{self.source.name}, {format_ranges(self.source.unit, sorted(self.rows))}"
                rank = f" of rank {get_rank()}" if self._is_job else ""
                warn(
                    f"{where}: the batch{rank} for step {step + 1:,} has no token to learn, and "
                    "would make the weights NaN. It is passed over, as any other such will be"
                )
        raise UsageError(
            f"{self.source.name}: no batch has a token left to learn. Raise --max-seq-length"
        )

    def first_wider_than(self, width: float, steps: int) -> tuple[int, int] | None:
        """In how many steps of this epoch such a batch comes, and its width.

        Looking ahead tokenizes those rows early, and mlx-lm keeps them.
        """
        drawn, deadline = (self._drawn - 1) % self.per_epoch + 1, time.monotonic() + _SECONDS_AHEAD
        with (
            preserve_random_state(),
            contextlib.suppress(UsageError),
        ):  # A bad row has its own time.
            np.random.set_state(self._shuffle)
            epoch = self._training.batches("train", loop=False)
            for later, (tokens, _) in enumerate(itertools.islice(epoch, drawn, drawn + steps), 1):
                if tokens.shape[1] > width:
                    return later, tokens.shape[1]
                if time.monotonic() > deadline:
                    break
        return None

    def _next(self) -> Any:
        if self._drawn % self.per_epoch == 0:
            self._shuffle = np.random.get_state()
        self._drawn += 1
        self.rows.clear()
        return next(self._stock)

    def _place(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "shuffle": self._shuffle, "now": np.random.get_state()}

    def place(self, step: int) -> dict[str, Any]:
        """The place after `step` iterations, even if the next batch has been drawn."""
        if self._place_of_step is not None and self._place_of_step[0] == step:
            return self._place_of_step[1]
        return self._place()

    def seek(self, place: dict[str, Any]) -> None:
        np.random.set_state(place["shuffle"])
        into_epoch = place["drawn"] % self.per_epoch
        self._drawn, self._shuffle = place["drawn"] - into_epoch, place["shuffle"]
        for _ in range(into_epoch):
            self._next()
        np.random.set_state(place["now"])
