"""Keep one non-finite term of a loss from making the whole loss non-finite."""

from typing import Any

from mlx_report.utils.messages import warn_caller


def check_and_fix_inf_nan(
    array: Any, loss_name: str = "default", hard_max: float | None = 100
) -> Any:
    """Zero an MLX array's non-finite entries, and clamp it to ±`hard_max`. None passes through.

    It warns about non-finite entries, which waits for the array to be computed. Under `mx.compile`
    the values cannot be read, so it is silent. Report the original and not the result, because a
    zero would hide the fault. The gradient of whatever made a non-finite entry can still be NaN.
    """
    if array is None:
        return None
    if hard_max is not None and not hard_max >= 0:
        raise ValueError(f"hard_max must be None or at least 0, not {hard_max}")
    import mlx.core as mx

    if not isinstance(array, mx.array):
        array = mx.array(array)
    finite = mx.isfinite(array)
    try:
        if not finite.all().item():
            warn_caller(f"{loss_name} has NaN or infinite values, which were set to 0")
    except ValueError:  # The array is being traced, and has no values yet.
        pass
    fixed = mx.where(finite, array, mx.zeros_like(array))
    if hard_max is None:
        return fixed
    return mx.clip(fixed, -hard_max, hard_max)
