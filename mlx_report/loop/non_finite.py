"""Describe this module."""

from typing import Any

from mlx_report.utils.messages import warn_caller


def check_and_fix_inf_nan(
    array: Any, loss_name: str = "default", hard_max: float | None = 100
) -> Any:
    """Zero an MLX array's non-finite entries, and clamp it to ±`hard_max`. None passes through.

    It warns where the values can be read, which waits for them, and is silent under `mx.compile`.
    Report the original, not the result: a zero would hide the fault. The gradient of what made
    a non-finite entry can still be NaN.
    """
    if array is None:
        return None
    if hard_max is not None and not hard_max >= 0:
        raise ValueError(f"hard_max must be None, or 0 or more; not {hard_max}")
    import mlx.core as mx

    array = array if isinstance(array, mx.array) else mx.array(array)
    finite = mx.isfinite(array)
    try:
        if not finite.all().item():
            warn_caller(f"{loss_name} has NaN or infinite values, which were set to 0")
    except ValueError:  # It is being traced.
        pass
    fixed = mx.where(finite, array, mx.zeros_like(array))
    return fixed if hard_max is None else mx.clip(fixed, -hard_max, hard_max)
