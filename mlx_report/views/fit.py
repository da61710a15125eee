"""`check --fit`: the memory and the time that a fine-tune will take."""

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
from mlx_report.views.terminal import console, print_statement, print_unbroken
from mlx_report.views.wording import Statement


def show_fit(fit: FitReport) -> None:
    out, measured, limit = console(), fit.measured, fit.limit
    room = f"{limit.source} is {format_bytes(limit.size)}."
    label, tone = ("It fits:", "good") if fit.fits else ("It does not fit:", "bad")
    out.print()
    print_statement(
        out, Statement(label, f"{_memory(measured)}, and {room}", tone, _details(measured))
    )
    if fit.generates_text:
        out.print("  That leaves out generating for --scorer or samples, at each validation.")
    if fit.remedy is not None:
        print_unbroken(out, "These fit:", shlex.join(fit.remedy.flags))
        for line in _about(fit.remedy):
            out.print(f"  {line}")
    elif not fit.fits:
        out.print(
            "No smaller batch, nor fewer layers, will do. Take a smaller or a quantized model."
        )


def _memory(measured: CostEstimate) -> str:
    peak = format_bytes(measured.peak)
    if measured.is_a_lower_bound:
        return f"it needs {peak} before any batch"
    return f"the peak is {peak}, or {format_bytes(measured.required_memory)} with MLX's cache"


def _details(measured: CostEstimate) -> tuple[str, ...]:
    if measured.seconds_per_step is None:
        return ()
    how = f"Measured on the run's widest batch, of {measured.widest:,} tokens."
    if measured.measured_to < measured.widest:
        how = (
            f"Measured up to {measured.measured_to:,} tokens, and extrapolated to the run's widest "
            f"batch, of {measured.widest:,}."
        )
    whole = human_readable_time(measured.seconds)
    return (
        how,
        f"A step takes {format_number(measured.seconds_per_step)} s, and the run about {whole}.",
    )


def _about(remedy: SuggestedSettings) -> list[str]:
    said = [f"With them {_memory(remedy.measured)}.", *_details(remedy.measured)]
    if remedy.dropped_lines:
        rows = f"{format_count(len(remedy.dropped_lines), 'training row')} ({format_ranges('line', remedy.dropped_lines)})"
        said.append(f"That length would cut {rows}. Add --write DIR for a copy without them.")
    return said


def as_json(fit: FitReport) -> dict[str, Any]:
    remedy = fit.remedy
    about = remedy and _figures(remedy.measured) | {
        "flags": remedy.flags,
        "lines": remedy.dropped_lines,
    }
    return _figures(fit.measured) | {
        "fits": fit.fits,
        "limit": fit.limit.size / 1e9,
        "remedy": about,
    }


def _figures(measured: CostEstimate) -> dict[str, Any]:
    return {
        "peak_memory": measured.peak / 1e9,
        "with_cache": measured.required_memory / 1e9,
        "seconds_per_step": measured.seconds_per_step,
        "seconds": measured.seconds,
        "widest_batch": measured.widest,
        "measured_to": measured.measured_to,
    }
