"""The step at which each report is stored.

Readers keep one value for each key and step. A loop that counts from the beginning in every epoch
would overwrite its earlier epochs, so its steps are continued from the highest step so far.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from mlx_report.runs.history import History
from mlx_report.utils.messages import warn_caller
from mlx_report.utils.metrics import infer_split


@dataclass(kw_only=True, slots=True)
class _Series:
    """Where one key stands. Steps are as the loop gave them, before any offset."""

    last_step: int
    second_step: int = 0  # A return to below this is a restart, and not a rewind to a checkpoint.
    offset: int = 0
    epoch: int = 0
    last_value: float | None = None  # None for media, and for what was logged before a resume
    is_held_out: bool


class StepCounter:
    """Tracks a run's steps, and continues those that restart.

    Only the keys that restart are renumbered. Others may be logged by epoch or by global step.

    Attributes:
        highest: The highest step of the run, or -1 before the first.
    """

    def __init__(self) -> None:
        self.highest = -1
        self._series: dict[str, _Series] = {}
        self._epoch = 0  # the number of restarts
        self._offset = 0  # of the latest restart
        self._batch = 0  # the last step that the offset was added to
        self._has_training_restarted = False  # and not only the batches of a validation
        self._has_warned_of_overwrite = False

    @classmethod
    def resumed(cls, history: History) -> "StepCounter":
        """Return a counter that continues the curves of an earlier start."""
        counter = cls()
        if history.step is not None:
            counter.highest = history.step
        for key in history.keys():
            steps = history.curve(key).steps
            if len(steps) and not history.is_system_metric(key):
                series = _Series(last_step=int(steps[-1]), is_held_out=_is_held_out(key))
                if len(steps) > 1:
                    series.second_step = int(steps[1])
                counter._series[key] = series
        return counter

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the epoch, which the journal lacks. Empty before a restart."""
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
        if not state:
            return
        for key, fields in state["series"].items():
            self._series[key] = _Series(**fields)
        self._epoch = state["epoch"]
        self._offset = state["offset"]
        self._batch = state["batch"]
        self._has_training_restarted = state["has_training_restarted"]

    def record_if_later(self, values: Mapping[str, float], step: int) -> bool:
        """Record the usual report, which only extends its curves. Return False for any other."""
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

    def stored_step(self, keys: Collection[str], step: int) -> int:
        """Return the step at which a report will be stored, or has just been."""
        return step + self._offset_for(keys, step)

    def record(self, values: Mapping[str, float | None], step: int | None) -> int:
        """Record a report, in which media are None. Return the step to store it at."""
        offset = 0
        if step is None:
            step = self.highest + 1
        else:
            offset = self._offset_for(values, step)
            if (key := self._restarted_key(values, step)) is not None:
                self._begin_epoch(key, step, offset)
        if offset:
            self._offset = offset
            self._batch = step
        for key, value in values.items():
            self._update(key, value, step, offset)
        self.highest = max(self.highest, step + offset)
        return step + offset

    def _restarted_key(self, keys: Collection[str], step: int) -> str | None:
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
        series = self._series.get(key)
        if series is None:
            return _is_held_out(key)
        return series.is_held_out and step > series.last_step

    def _offset_for(self, keys: Collection[str], step: int) -> int:
        known = [self._series[key] for key in keys if key in self._series]
        if self._restarted_key(keys, step) is not None:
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
        if not self._epoch:
            warn_caller(
                f"the step of {key!r} restarted at {step:,}. To keep the earlier values, it is "
                f"stored as step {step + offset:,}, and later steps continue from there"
            )
        self._epoch += 1

    def _update(self, key: str, value: float | None, step: int, offset: int) -> None:
        series = self._series.get(key)
        if series is None:
            series = _Series(last_step=step, is_held_out=_is_held_out(key))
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

    def _warn_if_overwritten(self, key: str, series: _Series, value: float, step: int) -> None:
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
