"""Telling a run that is stuck from one that is slow."""

from collections.abc import Callable

_USUAL_GAPS = 5
_STARTING = 3  # A model may have to be downloaded first.


class StallWatch:
    """A stall is a silence of `least` seconds, and five times the longest that has ended."""

    def __init__(self, least: float, clock: Callable[[], float]) -> None:
        self._least, self._clock, self._heard_at = least, clock, clock()
        self._longest: float | None = None
        self._is_told = False

    def note_report(self) -> None:
        gap = 0.0 if self._longest is None else self._clock() - self._heard_at
        self._longest = max(self._longest or 0.0, gap)
        self._heard_at, self._is_told = self._clock(), False

    def new_stall(self) -> float | None:
        """The length of the silence, once for each stall."""
        usual = _STARTING * self._least if self._longest is None else _USUAL_GAPS * self._longest
        if self._is_told or (silence := self._clock() - self._heard_at) <= max(self._least, usual):
            return None
        self._is_told = True
        return silence
