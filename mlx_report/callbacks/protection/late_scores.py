"""Detecting late scores: validation scores of weights that the model no longer has.

A validation that runs in the background is logged after training has moved on. Saving the model
then would store later weights under that score.
"""

import threading
from dataclasses import astuple, dataclass
from typing import Any

# Scores are numbered by epoch if the loop's count grows this many times as fast as their step.
_MIN_STEPS_IN_EPOCH = 5


@dataclass(frozen=True, kw_only=True)
class _LoggedStep:
    """The step that a report was logged with, and where the loop was at that time."""

    step: int
    position: int


class LateScoreDetector:
    """Compares the steps of scores with the progress of training.

    A `position` is the loop's own count: the step in progress, or else the last one done. The
    logged steps may count something else, such as optimizer updates, batches or epochs.

    Attributes:
        assumed_step: The step of a first score that was assumed to be an epoch number, and so on
            time, until the next score confirms that.
    """

    def __init__(self) -> None:
        self.assumed_step: int | None = None
        self._training_thread: int | None = None
        self._last_training: _LoggedStep | None = None
        self._last_score: _LoggedStep | None = None
        self._was_late = False
        self._steps_in_earlier_epochs = 0  # for a loop that restarts its count in each epoch

    def record_training_thread(self) -> None:
        """Record that the calling thread is the one that trains."""
        self._training_thread = threading.get_ident()

    def record_training_report(self, step: int, position: int) -> None:
        """Record a report of a training metric."""
        if self._last_training is not None and position < self._last_training.position:
            self._steps_in_earlier_epochs += self._last_training.position
        self._last_training = _LoggedStep(step=step, position=position)

    @property
    def training_step(self) -> int | None:
        """The step of the latest training report."""
        return self._last_training.step if self._last_training else None

    def check_late(self, step: int, *, position: int | None, steps_done: int) -> bool:
        """Record a score, and return whether the weights have been trained since its step.

        Args:
            step: The step that the score was logged with.
            position: The loop's position, or None if it is unknown.
            steps_done: The number of steps that the loop is known to have finished.
        """
        previous = self._last_score
        score = _LoggedStep(
            step=step, position=self._steps_in_earlier_epochs + (position or steps_done)
        )
        self._last_score = score
        if self._training_thread not in (None, threading.get_ident()):
            return step != position  # The step in progress may already have changed the weights.
        if score != previous:
            is_behind = step not in (position, steps_done) and self._is_behind(step, steps_done)
            self._was_late = is_behind and not _is_epoch_number(score, previous)
            if not self._was_late:
                self.assumed_step = step if is_behind and previous is None else None
        return self._was_late

    def state_dict(self) -> dict[str, Any]:
        """Return the latest score's step and position, for a checkpoint."""
        return {"score": astuple(self._last_score) if self._last_score else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if state.get("score"):
            step, position = state["score"]
            self._last_score = _LoggedStep(step=step, position=position)

    def _is_behind(self, step: int, steps_done: int) -> bool:
        """Return whether a score's step is lower than the step that training has reached."""
        if self._last_training is None:
            return step < steps_done
        if step < self._last_training.step:
            return True
        lag = self._last_training.position - self._last_training.step
        counts_like_the_loop = lag in (0, 1)  # from 1, or from 0
        return counts_like_the_loop and step < steps_done - lag


def _is_epoch_number(score: _LoggedStep, previous: _LoggedStep | None) -> bool:
    """Return whether a score's step seems to count epochs, and not training steps."""
    # Epochs may be counted from 1 or from 0.
    if not any(_could_be_epochs(score.step + first, score.position) for first in (0, 1)):
        return False
    if previous is None:
        return True
    return _could_be_epochs(score.step - previous.step, score.position - previous.position)


def _could_be_epochs(epochs: int, steps: int) -> bool:
    """Return whether that many steps could be that many epochs, and not a validation's delay."""
    if epochs <= 0:
        return False
    if steps >= _MIN_STEPS_IN_EPOCH * epochs:
        return True
    return steps > epochs and steps % epochs == 0  # Short epochs have to be of one length.
