"""The output of `check --fit`: the memory and the time that a fine-tune will take."""

import shlex
from typing import Any

from mlx_report.training.fit.estimates import CostEstimate
from mlx_report.training.fit.memory_check import FitReport, SuggestedSettings
from mlx_report.utils.formatting import (
    format_bytes,
    format_count,
    format_number,
    format_ranges,
    human_readable_time,
)
from mlx_report.views.terminal import make_console, print_field, print_statement
from mlx_report.views.wording import Statement


def show_fit(report: FitReport) -> None:
    """Print whether the training fits in memory, its duration, and settings that would fit."""
    console = make_console()
    limit = f"{report.limit.source} is {format_bytes(report.limit.size)}."
    statement = Statement(
        label="Fits in memory:" if report.fits else "Does not fit in memory:",
        text=f"{_describe_memory(report.measured)}, and {limit}",
        tone="good" if report.fits else "bad",
        details=_describe_measurement(report.measured),
    )
    console.print()
    print_statement(console, statement)
    if report.generates_text:
        console.print(
            "  This does not include generation for --scorer or samples at each validation."
        )
    if report.remedy is not None:
        print_field(console, "Settings that fit:", shlex.join(report.remedy.flags))
        for line in _describe_suggestion(report.remedy):
            console.print(f"  {line}")
    elif not report.fits:
        console.print(
            "It does not fit even with a smaller batch or fewer layers. Use a smaller or a "
            "quantized model."
        )


def _describe_memory(estimate: CostEstimate) -> str:
    peak = format_bytes(estimate.peak)
    if estimate.is_lower_bound:
        return f"it needs {peak} before any batch"
    return f"the peak is {peak}, or {format_bytes(estimate.required_memory)} with MLX's cache"


def _describe_measurement(estimate: CostEstimate) -> tuple[str, ...]:
    """Say which batch was measured and how long training takes, if a step could be timed."""
    if estimate.seconds_per_step is None:
        return ()
    if estimate.measured_to < estimate.widest:
        method = (
            f"Measured up to {estimate.measured_to:,} tokens, and extrapolated to the run's "
            f"longest batch ({estimate.widest:,} tokens)."
        )
    else:
        method = f"Measured on the run's longest batch ({estimate.widest:,} tokens)."
    step_time = format_number(estimate.seconds_per_step)
    total_time = human_readable_time(estimate.seconds)
    return method, f"A step takes {step_time} s, and the run about {total_time}."


def _describe_suggestion(suggestion: SuggestedSettings) -> list[str]:
    """Describe the cost of the suggested settings, and the rows that they would truncate."""
    lines = [f"With these settings, {_describe_memory(suggestion.measured)}."]
    lines += _describe_measurement(suggestion.measured)
    if suggestion.dropped_lines:
        count = format_count(len(suggestion.dropped_lines), "training row")
        rows = f"{count} ({format_ranges('line', suggestion.dropped_lines)})"
        lines.append(f"That length would truncate {rows}. Add --write DIR for a copy without them.")
    return lines


def as_json(report: FitReport) -> dict[str, Any]:
    """Return the `fit` key of `check --fit --json`. Memory is in GB."""
    suggestion = None
    if report.remedy is not None:
        suggestion = {
            **_estimate_to_json(report.remedy.measured),
            "flags": report.remedy.flags,
            "lines": report.remedy.dropped_lines,
        }
    return {
        **_estimate_to_json(report.measured),
        "fits": report.fits,
        "limit": report.limit.size / 1e9,
        "remedy": suggestion,
    }


def _estimate_to_json(estimate: CostEstimate) -> dict[str, Any]:
    return {
        "peak_memory": estimate.peak / 1e9,
        "with_cache": estimate.required_memory / 1e9,
        "seconds_per_step": estimate.seconds_per_step,
        "seconds": estimate.seconds,
        "widest_batch": estimate.widest,
        "measured_to": estimate.measured_to,
    }
