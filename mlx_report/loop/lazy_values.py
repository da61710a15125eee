"""Numbers that a device may still be computing."""

import copy
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from mlx_report.core.arrays import element_count, is_mlx, is_torch, to_number

_MOST_PENDING = 64


class Pending:
    """Hands `(value, weight)` pairs to `settle` in order, each once it is free to read."""

    def __init__(self, settle: Callable[[float, float], None]) -> None:
        self._settle = settle
        self._queue: deque[tuple[Any, Any]] = deque()
        self.added = 0

    def add(self, value: Any, weight: Any = 1) -> None:
        weight = _hold(weight)
        if type(weight) in (int, float):
            _checked(weight)
        self._queue.append((_hold(value), weight))
        self.added += 1
        if len(self._queue) > _MOST_PENDING:  # The device has long been done with the oldest.
            self._settle_oldest()

    def drain(self) -> None:
        while self._queue:
            self._settle_oldest()

    def clear(self) -> None:
        self._queue.clear()

    def _settle_oldest(self) -> None:
        value, weight = self._queue.popleft()
        self._settle(to_number(value), _checked(to_number(weight)))


def _checked(weight: float) -> float:
    if not weight >= 0:
        raise ValueError(f"n must be 0 or more, not {weight}")
    return weight


def _hold(value: Any) -> Any:
    """A snapshot that holds no graph, made without waiting."""
    if type(value) in (float, int):
        return value
    if is_mlx(value) and value.size == 1:
        try:
            sys.modules["mlx.core"].async_eval(value)  # Scheduling detaches it from its inputs.
        except (ValueError, RuntimeError):  # Under mx.grad it can still be read.
            return to_number(value)
        return copy.copy(value)  # `value += 1` would change what a plain reference sees.
    if is_torch(value) and element_count(value) == 1 and value.device.type != "cpu":
        return value.detach().clone()
    return to_number(value)
