"""Telling whether a validation score is of the weights that the model has now.

A validation that runs in the background is logged after training has moved on. Saving the model
then would store later weights under that score.
"""

import threading
from dataclasses import astuple, dataclass
from typing import Any

# Scores are numbered by epoch if the loop's count grows this many times as fast as their step.
_MIN_STEPS_IN_EPOCH = 5


@dataclass(frozen=True, kw_only=True)
class _Report:
    """The step that a report was logged with, and where the loop was at that time."""

    step: int
    position: int


class LateScores:
    """Compares the steps of scores with the progress of training.

    A `position` is the loop's own count: the step in progress, or else the last one done. The
    logged steps may count something else, such as optimizer updates, batches or epochs.
    """

    def __init__(self) -> None:
        # The step of a first score that was taken for an epoch number, until the next confirms it.
        self.assumed_step: int | None = None
        self._thread: int | None = None
        self._training: _Report | None = None
        self._score: _Report | None = None
        self._was_late = False
        self._earlier_epochs = 0  # their steps, in a loop that counts anew in each

    def note_training_thread(self) -> None:
        self._thread = threading.get_ident()

    def note_training(self, step: int, position: int) -> None:
        """Record a report of a training metric."""
        if self._training is not None and position < self._training.position:
            self._earlier_epochs += self._training.position
        self._training = _Report(step=step, position=position)

    @property
    def training_step(self) -> int | None:
        """The step of the latest training report."""
        return self._training.step if self._training else None

    def is_late(self, step: int, *, position: int | None, done: int) -> bool:
        """Record a score, and return whether the weights have been trained since its step.

        Args:
            position: None if it is unknown.
            done: The number of steps that the loop is known to have finished.
        """
        previous = self._score
        score = _Report(step=step, position=self._earlier_epochs + (position or done))
        self._score = score
        if self._thread not in (None, threading.get_ident()):
            return step != position  # The step in progress may already have changed the weights.
        if score != previous:
            is_behind = step not in (position, done) and self._is_behind(step, done)
            self._was_late = is_behind and not _is_epoch_number(score, previous)
            if not self._was_late:
                self.assumed_step = step if is_behind and previous is None else None
        return self._was_late

    def state_dict(self) -> dict[str, Any]:
        return {"score": astuple(self._score) if self._score else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("score"):
            step, position = state["score"]
            self._score = _Report(step=step, position=position)

    def _is_behind(self, step: int, done: int) -> bool:
        if self._training is None:
            return step < done
        if step < self._training.step:
            return True
        lag = self._training.position - self._training.step
        counts_like_the_loop = lag in (0, 1)  # from 1, or from 0
        return counts_like_the_loop and step < done - lag


def _is_epoch_number(score: _Report, previous: _Report | None) -> bool:
    # Epochs may be counted from 1 or from 0.
    if not any(_are_epochs(score.step + first, score.position) for first in (0, 1)):
        return False
    if previous is None:
        return True
    return _are_epochs(score.step - previous.step, score.position - previous.position)


def _are_epochs(epochs: int, steps: int) -> bool:
    """Return whether that many steps could be that many epochs, and not a validation's delay."""
    if epochs <= 0:
        return False
    if steps >= _MIN_STEPS_IN_EPOCH * epochs:
        return True
    return steps > epochs and steps % epochs == 0  # Short epochs have to be of one length.
