"""Choosing the step at which each report is stored.

Readers keep one value for each key and step. A loop that restarts its step count in every epoch
would overwrite its earlier epochs, so an offset is added that continues from the highest step.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from mlx_report.runs.history import History
from mlx_report.utils.messages import warn_caller
from mlx_report.utils.metrics import infer_split


@dataclass(kw_only=True, slots=True)
class _KeySteps:
    """The steps logged for one key. The field names are stored in checkpoints.

    Attributes:
        last_step: The latest step as the loop gave it, without the offset.
        second_step: The second step that was logged, or 0 until then. Going back below it is a
            restart, and not a rewind to a checkpoint.
        offset: What was added to `last_step` when it was stored.
        epoch: The number of restarts before the latest value.
        last_value: The latest value. None for media, and for what was logged before a resume.
        is_held_out: The key is a validation or test metric.
    """

    last_step: int
    second_step: int = 0
    offset: int = 0
    epoch: int = 0
    last_value: float | None = None
    is_held_out: bool


class StepCounter:
    """Tracks a run's steps, and continues those that restart.

    Only the keys that restart are renumbered. Others may be logged by epoch or by global step.

    Attributes:
        highest: The highest step of the run, or -1 before the first.
    """

    def __init__(self) -> None:
        self.highest = -1
        self._series: dict[str, _KeySteps] = {}
        self._epoch = 0  # the number of restarts
        self._offset = 0  # the offset of the latest restart
        self._batch = 0  # the last step that the offset was added to
        self._has_training_restarted = False  # False if only validation batches restarted.
        self._has_warned_of_overwrite = False

    @classmethod
    def from_history(cls, history: History) -> "StepCounter":
        """Return a counter that continues the curves of a stored run."""
        counter = cls()
        if history.step is not None:
            counter.highest = history.step
        for key in history.keys():
            steps = history.curve(key).steps
            if len(steps) and not history.is_system_metric(key):
                series = _KeySteps(last_step=int(steps[-1]), is_held_out=_is_held_out(key))
                if len(steps) > 1:
                    series.second_step = int(steps[1])
                counter._series[key] = series
        return counter

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the epoch, which the journal lacks. Empty before a restart."""
        if not self._epoch:
            return {}
        series = dict(self._series)  # Another thread may log a new key meanwhile.
        return {
            "series": {key: asdict(series[key]) for key in series},
            "epoch": self._epoch,
            "offset": self._offset,
            "batch": self._batch,
            "has_training_restarted": self._has_training_restarted,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position that `state_dict` returned."""
        if not state:
            return
        for key, fields in state["series"].items():
            self._series[key] = _KeySteps(**fields)
        self._epoch = state["epoch"]
        self._offset = state["offset"]
        self._batch = state["batch"]
        self._has_training_restarted = state["has_training_restarted"]

    def try_record_fast(self, values: Mapping[str, float], step: int) -> bool:
        """Record a report that only extends known curves, or else return False.

        This is the hot path. It is for runs whose steps have never restarted.
        """
        if self._epoch:
            return False
        known = self._series
        for key in values:
            if key not in known or not 0 < known[key].second_step <= known[key].last_step < step:
                return False
        for key in values:
            series = known[key]
            series.last_step = step
            series.last_value = values[key]
        if step > self.highest:
            self.highest = step
        return True

    def get_stored_step(self, keys: Collection[str], step: int) -> int:
        """Return the step at which a report will be stored, or has just been."""
        return step + self._compute_offset(keys, step)

    def record(self, values: Mapping[str, float | None], step: int | None) -> int:
        """Record a report, in which media are None. Return the step to store it at."""
        offset = 0
        if step is None:
            step = self.highest + 1
        else:
            offset = self._compute_offset(values, step)
            restarted_key = self._find_restarted_key(values, step)
            if restarted_key is not None:
                self._begin_epoch(restarted_key, step, offset)
        if offset:
            self._offset = offset
            self._batch = step
        for key, value in values.items():
            self._update_series(key, value, step, offset)
        self.highest = max(self.highest, step + offset)
        return step + offset

    def _find_restarted_key(self, keys: Collection[str], step: int) -> str | None:
        """Return a key that shows that the loop has begun to count again, if there is one."""
        if any(self._is_next_validation(key, step) for key in keys):
            return None  # An epoch's summary may repeat a training key, at the epoch's number.
        for key in keys:
            series = self._series.get(key)
            if series is None or series.epoch < self._epoch:
                continue
            if step >= min(series.second_step, series.last_step):
                continue
            # Old checkpoints may be evaluated again, but a trainer validates at 0 as it starts.
            if not series.is_held_out or (step == 0 and series.last_value is not None):
                return key
        return None

    def _is_next_validation(self, key: str, step: int) -> bool:
        """Return whether `key` is a held-out metric that is new, or is at a later step."""
        series = self._series.get(key)
        if series is None:
            return _is_held_out(key)
        return series.is_held_out and step > series.last_step

    def _compute_offset(self, keys: Collection[str], step: int) -> int:
        """Return what to add to a report's step so that it overwrites no earlier epoch."""
        known = [self._series[key] for key in keys if key in self._series]
        if self._find_restarted_key(keys, step) is not None:
            offset = self.highest
            earlier = known
        else:
            offset = self._offset
            earlier = [series for series in known if series.epoch < self._epoch]
            is_renumbered = any(series.offset for series in known)
            goes_back = any(step < series.last_step for series in earlier)
            repeats = any(step == series.last_step for series in earlier)
            is_new_in_this_epoch = not known and self._batch <= step < self._batch + offset
            follows_training = self._has_training_restarted and (repeats or is_new_in_this_epoch)
            if not (is_renumbered or goes_back or follows_training):
                return 0
        for series in earlier:
            if not series.is_held_out:  # Batches may be counted from 0.
                offset = max(offset, series.last_step + series.offset + 1 - step)
        return offset

    def _begin_epoch(self, key: str, step: int, offset: int) -> None:
        """Count a restart of the steps, and warn about the first one."""
        if not self._epoch:
            warn_caller(
                f"the step of {key!r} restarted at {step:,}. To keep the earlier values, it is "
                f"stored as step {step + offset:,}, and later steps continue from there"
            )
        self._epoch += 1

    def _update_series(self, key: str, value: float | None, step: int, offset: int) -> None:
        """Record the latest step and value of one key."""
        series = self._series.get(key)
        if series is None:
            series = _KeySteps(last_step=step, is_held_out=_is_held_out(key))
            self._series[key] = series
        elif value is not None:
            self._warn_if_overwritten(key, series, value, step + offset)
            if not series.second_step and step > series.last_step:
                series.second_step = step
        series.last_step = step
        series.last_value = value
        series.offset = offset
        if offset and not series.is_held_out:
            self._has_training_restarted = True
        series.epoch = self._epoch

    def _warn_if_overwritten(self, key: str, series: _KeySteps, value: float, step: int) -> None:
        """Warn, once in a run, if a step repeats or goes back so that a value may be lost."""
        last_step = series.last_step + series.offset
        if self._has_warned_of_overwrite or step > last_step:
            return
        if series.is_held_out:
            if series.last_value is None or math.isclose(value, series.last_value, rel_tol=1e-3):
                return
        elif step == last_step:  # The micro-batches of one update share a step.
            return
        self._has_warned_of_overwrite = True
        warn_caller(
            f"{key!r} is logged at step {step:,}, and had already reached step {last_step:,}. "
            "Where a step repeats, only the later value counts. Pass a step that keeps increasing"
        )


def _is_held_out(key: str) -> bool:
    return infer_split(key) in ("validation", "test")
