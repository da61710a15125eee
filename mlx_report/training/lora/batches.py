"""Draw training batches in mlx-lm's order, from a position that can be saved and restored."""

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

_MAX_LOOKAHEAD_SECONDS = 30


class BatchLoader:
    """Wraps mlx-lm's batch iterator, so that a resumed run gets the same batches.

    mlx-lm shuffles each epoch and picks its validation batches with NumPy's global generator, so
    the saved position includes that generator's state.

    Attributes:
        batch_lines: The line numbers of this rank's rows in the latest batch.
        source: The training split.
    """

    def __init__(self, call: TrainCall) -> None:
        self.batch_lines: list[int] = []
        self.source = call.sources["train"]
        self._call = call
        self._batches_per_epoch = max(len(call.train_set) // call.args.batch_size, 1)
        self._iterator = call.batches("train", loop=True, drawn=self.batch_lines)
        self._batches_drawn = 0
        self._epoch_random_state = np.random.get_state()  # As it was before the epoch's shuffle.
        self._state_before_draw: tuple[int, dict[str, Any]] | None = None
        self._is_distributed = get_world_size() > 1
        self._has_warned = False

    @property
    def epochs(self) -> float:
        """The number of epochs drawn so far, with a fraction for the current one."""
        return self._batches_drawn / self._batches_per_epoch

    def draw(self, step: int) -> Any:
        """Return the next batch, after `step` completed steps.

        A batch with no target tokens is skipped on all ranks, since its loss of 0/0 would make
        the weights NaN.

        Raises:
            UsageError: A row cannot be tokenized, or no batch has any target tokens.
        """
        self._state_before_draw = (step, self._get_current_state())
        for _ in range(2 * self._batches_per_epoch):  # That is sure to include a whole epoch.
            batch = self._next_batch()
            is_usable = has_targets(batch)
            is_usable_on_all_ranks = is_usable
            if self._is_distributed:
                is_usable_on_all_ranks = bool(all_gather([is_usable]).all())
            if is_usable_on_all_ranks:
                return batch
            if not is_usable and not self._has_warned:
                self._has_warned = True
                self._warn_about_skipped_batch(step + 1)
        raise UsageError(
            f"{self.source.name}: no batch has any tokens to train on. Raise --max-seq-length"
        )

    def _warn_about_skipped_batch(self, step: int) -> None:
        lines = format_ranges(self.source.unit, sorted(self.batch_lines))
        location = f"{self.source.name}, {lines}"
        rank = f" of rank {get_rank()}" if self._is_distributed else ""
        warn(
            f"{location}: the batch{rank} for step {step:,} has no tokens to train on, and would "
            "make the weights NaN. Skipping it and any others like it"
        )

    def find_wider_batch(self, width: float, max_steps: int) -> tuple[int, int] | None:
        """Look ahead in this epoch for the first batch that is more than `width` tokens wide.

        Looking ahead tokenizes rows early, but mlx-lm caches them, so the work is not wasted.

        Returns:
            How many steps ahead the batch is, and its width. None if there is none within
            `max_steps`, or if the search takes too long.
        """
        position = (self._batches_drawn - 1) % self._batches_per_epoch + 1
        deadline = time.monotonic() + _MAX_LOOKAHEAD_SECONDS
        # A row that cannot be tokenized is reported when training reaches it.
        with preserve_random_state(), contextlib.suppress(UsageError):
            np.random.set_state(self._epoch_random_state)
            epoch = self._call.batches("train", loop=False)
            upcoming = itertools.islice(epoch, position, position + max_steps)
            for steps_ahead, (tokens, _) in enumerate(upcoming, 1):
                if tokens.shape[1] > width:
                    return steps_ahead, tokens.shape[1]
                if time.monotonic() > deadline:
                    break
        return None

    def _next_batch(self) -> Any:
        if self._batches_drawn % self._batches_per_epoch == 0:
            self._epoch_random_state = np.random.get_state()
        self._batches_drawn += 1
        self.batch_lines.clear()
        return next(self._iterator)

    def _get_current_state(self) -> dict[str, Any]:
        return {
            "drawn": self._batches_drawn,
            "shuffle": self._epoch_random_state,
            "now": np.random.get_state(),
        }

    def state_dict(self, step: int) -> dict[str, Any]:
        """Return the position after `step` steps, even if the next batch has been drawn since."""
        if self._state_before_draw is not None:
            saved_step, state = self._state_before_draw
            if saved_step == step:
                return state
        return self._get_current_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a position by repeating its epoch's shuffle and skipping the batches done."""
        np.random.set_state(state["shuffle"])
        batches_into_epoch = state["drawn"] % self._batches_per_epoch
        self._batches_drawn = state["drawn"] - batches_into_epoch
        self._epoch_random_state = state["shuffle"]
        for _ in range(batches_into_epoch):
            self._next_batch()
        np.random.set_state(state["now"])
