"""Detecting a compiled step that uses the same random numbers at every call.

Unless `mx.random.state` is among its inputs and outputs, `mx.compile` turns the random key into a
constant when it traces a function. A resumed process traces it again with another key, and no
checkpoint can hold the old one. The sign is a key that advances only while the step is traced.
"""

# The first step is traced, and so is the second if the first has created the optimizer's state.
_TRACED_STEPS = 2
_WATCHED_STEPS = 5

_ADVICE = (
    "MLX's random state changed in the first step but has not changed since. If the step is "
    "compiled and draws random numbers, it reuses the same ones, and a resume is not exact. Add "
    "mx.random.state to the inputs and outputs of mx.compile"
)


class FrozenRandomnessCheck:
    """Watches MLX's random key during the first steps of a process."""

    def __init__(self) -> None:
        self._key_before_step: list[int] = []
        self._advances: list[bool] = []
        self._is_watching = True

    def begin_step(self) -> None:
        """Record the key before a step."""
        if self._is_watching:
            self._key_before_step = _read_key()

    def end_step(self) -> str | None:
        """Record whether the step advanced the key. Return advice, once, if it looks frozen."""
        if not self._is_watching:
            return None
        self._advances.append(_read_key() != self._key_before_step)
        is_suspect = self._advances[0] and not any(self._advances[_TRACED_STEPS:])
        self._is_watching = is_suspect and len(self._advances) < _WATCHED_STEPS
        return _ADVICE if is_suspect and not self._is_watching else None


def _read_key() -> list[int]:
    import mlx.core as mx

    key: list[int] = mx.random.state[0].tolist()
    return key
