"""The position in a loop over epochs and batches, and the return to it after a resume.

A loader's order cannot be saved in general, but it can be drawn again. So a resume in the middle of
an epoch restores the random states of the epoch's start, lets the program shuffle, discards the
batches that were done, and only then continues from the checkpoint's own state.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import crc32c
import numpy as np

from mlx_report.callbacks.protection.training_state import UserState
from mlx_report.utils.arrays import is_mlx, is_torch
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.random_state import RandomStates
from mlx_report.utils.weights import compute_checksums

Batch = TypeVar("Batch")


class EpochPosition:
    """Counts epochs and batches, and replays the start of an epoch that was interrupted.

    Args:
        user_state: The loop's own state, whose NumPy generators may do the shuffling.
        saved: A result of `state_dict` to continue from, or None.

    Attributes:
        epochs_done: The number of whole epochs.
        batches_done: The number of batches done in the current epoch.
        awaits_batches: An epoch has begun, and has not yet asked for its batches.
        is_in_batches: The loop over the batches is running.
        has_ended_epoch: This process has finished an epoch.
    """

    def __init__(self, user_state: UserState, saved: dict[str, Any] | None) -> None:
        saved = saved or {}
        self.epochs_done: int = saved.get("epochs_done", 0)
        self.batches_done: int = saved.get("batches_done", 0)
        self.awaits_batches = False
        self.is_in_batches = False
        self.has_ended_epoch = False
        self._user_state = user_state
        self._random_at_start: dict[str, Any] | None = saved.get("random_at_start")
        self._first_batch: int | None = saved.get("first_batch")
        self._random_at_checkpoint: dict[str, Any] = {}
        self._values_at_checkpoint: dict[Any, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and what it takes to draw this epoch's batches again."""
        return {
            "epochs_done": self.epochs_done,
            "batches_done": self.batches_done,
            "random_at_start": self._random_at_start,
            "first_batch": self._first_batch,
        }

    def begin_epoch(self) -> int:
        """Return the epoch's number. Record its random states or, on resume, restore them."""
        self.awaits_batches = True
        if self._random_at_start is None:
            self._random_at_start = self._get_random_states()
        else:
            self._random_at_checkpoint = self._get_random_states()
            self._values_at_checkpoint = dict(self._user_state.values)
            self._set_random_states(self._random_at_start)
        return self.epochs_done + 1

    def end_epoch(self) -> None:
        """Count a finished epoch."""
        self.epochs_done += 1
        self.batches_done = 0
        self.awaits_batches = False
        self.is_in_batches = False
        self.has_ended_epoch = True
        self._random_at_start = None
        self._first_batch = None

    def iterate_remaining(
        self, loader: Iterable[Batch], reload_checkpoint: Callable[[], None]
    ) -> Iterator[Batch]:
        """Yield the batches of this epoch that are not done yet.

        Args:
            loader: All the batches of the epoch.
            reload_checkpoint: Undoes what the repeated start of the epoch did to the model.

        Raises:
            UsageError: The loader has fewer batches than were done.
        """
        batches = self._iterate_and_compare(loader)
        if self.batches_done:
            count = sum(1 for _ in itertools.islice(batches, self.batches_done))
            if count < self.batches_done:
                raise UsageError(
                    f"cannot resume after batch {self.batches_done:,} of epoch "
                    f"{self.epochs_done + 1:,}: the data loader now has only {count:,} batches"
                )
            reload_checkpoint()
            self._user_state.values.update(self._values_at_checkpoint)
            self._values_at_checkpoint = {}
            self._set_random_states(self._random_at_checkpoint)
        self.is_in_batches = True
        yield from batches
        self.is_in_batches = False

    def _iterate_and_compare(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Yield all batches, and warn if the first is not the one that this epoch began with."""
        for index, batch in enumerate(loader):
            if index == 0:
                checksum = _compute_batch_checksum(batch)
                if self._first_batch not in (None, checksum):
                    warn(
                        f"epoch {self.epochs_done + 1:,} starts with a different batch than "
                        "before, so the resume is not exact. Shuffle with a global random "
                        "generator or one stored in protector.state, and load the batches in a "
                        "fixed order"
                    )
                self._first_batch = checksum
            yield batch

    def _get_generators(self) -> dict[Any, np.random.Generator]:
        values = self._user_state.values
        return {key: values[key] for key in values if isinstance(values[key], np.random.Generator)}

    def _get_random_states(self) -> dict[str, Any]:
        generators = self._get_generators()
        return {
            "global": RandomStates().state_dict(),
            "user": {repr(key): generators[key].bit_generator.state for key in generators},
        }

    def _set_random_states(self, states: dict[str, Any]) -> None:
        RandomStates().load_state_dict(states["global"])
        for key, generator in self._get_generators().items():
            if repr(key) in states["user"]:
                generator.bit_generator.state = states["user"][repr(key)]


def _compute_batch_checksum(batch: Any) -> int:
    """Return a checksum of the arrays, numbers and text in a batch. Other objects are ignored."""
    if is_mlx(batch):
        return compute_checksums({"batch": batch})["batch"]
    if isinstance(batch, np.ndarray | np.generic) and not batch.dtype.hasobject:
        return crc32c.crc32c(batch.tobytes())
    if is_torch(batch):
        return crc32c.crc32c(batch.detach().cpu().to_dense().double().numpy().tobytes())
    if isinstance(batch, Mapping):  # The order of the keys may differ between processes.
        batch = sorted(map(_compute_batch_checksum, batch.items()))
    elif isinstance(batch, list | tuple):
        batch = list(map(_compute_batch_checksum, batch))
    elif not isinstance(batch, str | bytes | int | float):
        return 0
    return crc32c.crc32c(ascii(batch).encode())
