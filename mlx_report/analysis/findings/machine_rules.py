"""Rules about speed, memory use, crashes and the state of the machine."""

import math
import re
import statistics
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import RunCurves, median, split_quarters
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_gigabytes, format_number
from mlx_report.utils.system.memory import TOO_MANY_BUFFERS, is_out_of_memory

_SPEED_UNITS = {"tokens_per_second": "tokens/s", "iterations_per_second": "steps/s"}
_MIN_SWAP_GB = 1.0
_LARGE_CACHE_GB = 2.0
_DISPLAY_WATCHDOG = re.compile(r"Impacting ?Interactivity")
# In a shorter run, any other program's burst of work looks like a slowdown.
_MIN_SECONDS_FOR_SLOWDOWN = 30


def _get_peak(run: StoredRun, key: str, since: float = -math.inf) -> float:
    """Return a metric's highest value from `since` seconds on, or -inf if it has none."""
    curve = run.curve(key).finite()
    return float(curve.values[curve.seconds >= since].max(initial=-math.inf))


def _get_median(run: StoredRun, key: str) -> float | None:
    """Return the median of a metric's finite values, or None if it has none."""
    values = run.curve(key).finite().values
    return median(values) if len(values) else None


def describe_power_state(run: StoredRun) -> str | None:
    """Describe the power state of most of a run, such as "on battery", if it was sampled."""
    low_power_mode = _get_median(run, "system/low_power_mode")
    on_battery = _get_median(run, "system/on_battery")
    if low_power_mode is None and on_battery is None:
        return None
    source = "on battery" if on_battery else "on AC power"
    return f"{source} in low power mode" if low_power_mode else source


@rule("slowdown")
def detect_slowdown(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a lasting fall in training speed of more than 30%, with its likely causes."""
    key = next((key for key in _SPEED_UNITS if key in run.keys()), None)
    if key is None:
        return None
    speed = run.curve(key).finite().where(slice(1, None))  # The first report includes compiling.
    min_steps = _MIN_SECONDS_FOR_SLOWDOWN * (run.summary.iterations_per_second or 0)
    if len(speed.values) < 8 or (run.summary.step or 0) < min_steps:
        return None
    first_quarter, *_, last_quarter = split_quarters(speed.values)
    before = median(first_quarter)
    after = median(last_quarter)
    if not 0 <= after < 0.7 * before:
        return None
    if np.quantile(last_quarter, 0.75) >= np.quantile(first_quarter, 0.25):
        return None
    # Find the point that best divides the reports into a fast stretch and a slow one.
    last_fast = int(np.cumsum(speed.values - (before + after) / 2).argmax())
    first_slow = min(last_fast + 1, len(speed.steps) - 1)
    step = int(speed.steps[first_slow])
    causes = _find_slowdown_causes(run, since=float(speed.seconds[first_slow - 1]))
    explanation = f" Meanwhile {' and '.join(causes)}." if causes else ""
    remedy = " ".join(causes.values()) or "Check for other programs, heat, and longer examples."
    return Finding(
        kind="slowdown",
        step=step,
        message=(
            f"Speed fell from {format_number(before)} to {format_number(after)} "
            f"{_SPEED_UNITS[key]}, around step {step:,}.{explanation}"
        ),
        advice=Advice(remedy),
    )


def _find_slowdown_causes(run: StoredRun, since: float) -> dict[str, str]:
    """Map each cause that the system metrics show, from `since` seconds on, to its remedy."""
    causes = {}
    swap = _get_peak(run, "system/swap_growth", since)
    if swap >= _MIN_SWAP_GB:
        causes[f"swap grew by {format_gigabytes(swap)}"] = "Use smaller batches."
    if _get_peak(run, "system/memory_pressure", since) >= 2:
        causes["memory was under pressure"] = "Close other programs."
    if _get_peak(run, "system/thermal_pressure", since) >= 1:
        causes["the machine was under thermal pressure"] = "Improve its cooling."
    if _get_peak(run, "system/on_battery", since) >= 1:
        causes["it ran on battery"] = "Connect the power adapter."
    if _get_peak(run, "system/low_power_mode", since) >= 1:
        causes["low power mode was on"] = "Turn low power mode off."
    return causes


@rule("memory_growth")
def detect_memory_growth(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report memory use that grew through every quarter of the run, as a leak does."""
    for key in ("active_memory", "peak_memory", "cache_memory", "system/active_memory"):
        curve = run.curve(key).finite()
        if len(curve.values) < 8:
            continue
        medians = [median(quarter) for quarter in split_quarters(curve.values)]
        growth = medians[-1] - medians[0]
        # A longer batch raises memory once. A leak raises it all the time.
        is_steady = all(later - earlier > 0.15 * growth for earlier, later in pairwise(medians))
        if is_steady and growth > max(0.2 * medians[0], 0.25):
            return Finding(
                kind="memory_growth",
                step=run.summary.step,
                message=(
                    f"Memory ({key}) grew steadily from {format_gigabytes(medians[0])} to "
                    f"{format_gigabytes(medians[-1])}."
                ),
                advice=Advice(
                    "Check for arrays that are kept between steps. If the cache is growing, call "
                    "mx.clear_cache."
                ),
            )
    return None


@rule("swapping")
def detect_swapping(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report that the machine's swap grew by a gigabyte or more during the run."""
    swap = _get_peak(run, "system/swap_growth")
    if swap < _MIN_SWAP_GB:
        return None
    message = f"The machine's swap grew by {format_gigabytes(swap)} during the run."
    active = _get_peak(run, "system/active_memory")
    limit = _get_peak(run, "system/working_set_limit")
    if limit > 0 and active > 0:
        message += (
            f" MLX used up to {format_gigabytes(active)}, and Metal recommends at most "
            f"{format_gigabytes(limit)}."
        )
    if advice.uses_mlx_lm_flags(run):
        remedy = "Lower --batch-size or --max-seq-length, or use --grad-checkpoint."
    else:
        remedy = "Use smaller batches or shorter sequences."
    return Finding(kind="swapping", step=None, message=message, advice=Advice(remedy))


@rule("large_cache")
def detect_large_cache(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report an MLX buffer cache that grew far larger than the memory in use."""
    for prefix in ("", "system/"):
        cache = _get_peak(run, f"{prefix}cache_memory")
        active = _get_peak(run, f"{prefix}active_memory")
        if active <= 0 or cache <= max(3 * active, _LARGE_CACHE_GB):
            continue
        if advice.uses_mlx_lm_flags(run):
            remedy = "Lower --max-seq-length, because each batch length adds to the cache."
        else:
            remedy = "Call mx.set_cache_limit, or mx.clear_cache after each step."
        return Finding(
            kind="large_cache",
            step=None,
            message=(
                f"MLX's buffer cache reached {format_gigabytes(cache)}, with only "
                f"{format_gigabytes(active)} in use. Peak memory excludes the cache, which can "
                "make the machine swap."
            ),
            advice=Advice(remedy),
        )
    return None


@rule("crash")
def detect_crash(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run that crashed or failed, with its last readings and how to recover."""
    if run.status not in ("crashed", "failed"):
        return None
    step = run.summary.step
    when = "before its first report" if step is None else f"after step {step:,}"
    dead_ranks = [
        str(rank) for rank, state in run.journals.states().items() if state.status == run.status
    ]
    subject = f"Rank {' and '.join(dead_ranks)}" if len(run.ranks) > len(dead_ranks) else "The run"
    reason = f": {run.reason}" if run.reason else ""
    message = f"{subject} {run.status} {when}{reason}".rstrip(".") + "."
    if readings := _format_last_readings(run):
        message += f" Last readings: {', '.join(readings)}."
    return Finding(kind="crash", step=step, message=message, advice=_suggest_crash_recovery(run))


def _format_last_readings(run: StoredRun) -> list[str]:
    """Format the last loss, speed, memory and battery level, where the run has them."""
    metrics = (
        (run.journals.history().loss_key("train") or "loss", "loss {}", format_number),
        ("tokens_per_second", "speed {} tokens/s", format_number),
        ("peak_memory", "peak memory {}", format_gigabytes),
        ("system/free_memory", "free memory {}", format_gigabytes),
        ("system/battery_percent", "battery {}%", format_number),
    )
    readings = []
    for key, template, format_value in metrics:
        _, values = run.series(key)
        if len(values):
            readings.append(template.format(format_value(values[-1])))
    return readings


def _suggest_crash_recovery(run: StoredRun) -> Advice:
    """Explain the likely cause of a crash, and advise how to continue."""
    continuation = advice.suggest_continuing(run)
    if run.reason is None:
        cause = "It was killed, lost power, or Metal aborted it for lack of memory."
        return _suggest_memory_remedy(run, cause, continuation)
    if TOO_MANY_BUFFERS.search(run.reason):
        cause = (
            "Metal ran out of buffers, not memory, so a smaller batch will not help. Small arrays "
            "are kept alive or unevaluated between steps: update MLX and the trainer, and "
            "evaluate all state at each step. Restarting frees the buffers."
        )
        return Advice.combine(cause, continuation)
    if _DISPLAY_WATCHDOG.search(run.reason):
        cause = (
            "macOS stopped a long GPU command to keep the display responsive. Memory was not the "
            "cause. Turn the display off while training, or first run `export "
            "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1`."
        )
        return Advice.combine(cause, continuation)
    if is_out_of_memory(run.reason) or "GPU Timeout" in run.reason:
        return _suggest_memory_remedy(run, "Metal ran out of memory or time.", continuation)
    if advice.is_imported_log(run) and run.status == "crashed":
        return Advice.combine("It was killed, or the log is incomplete.", continuation)
    return Advice.combine("Fix the error.", continuation or "Then run it again.")


def _suggest_memory_remedy(run: StoredRun, cause: str, continuation: Advice) -> Advice:
    """Advise how to use less memory after a crash that may have come from a lack of it.

    A resume cannot change the batch size or the length, so lowering them takes a new run.
    """
    if not advice.uses_mlx_lm_flags(run):
        return Advice.combine(cause, "If it was memory, use smaller batches.", continuation)
    if run.reason is None and continuation:
        return Advice.combine(cause, continuation)
    new_run = "start a new run with the flags that `mlx_report check --fit` suggests"
    if run.training_config.grad_checkpoint:
        return Advice.combine(cause, f"Close other programs, or {new_run}.")
    remedy = f"--grad-checkpoint needs less memory; if that is not enough, {new_run}."
    return Advice.combine(cause, remedy, advice.suggest_continuing(run, "--grad-checkpoint"))


class RankStats(NamedTuple):
    """The status, speed and memory of one rank of a distributed run.

    `unit` is the unit of `speed`. The field names are JSON keys.
    """

    rank: int
    status: str
    speed: float | None
    unit: str
    peak_memory: float | None


def compute_rank_stats(run: StoredRun) -> list[RankStats]:
    """Return the status, median speed and peak memory of each rank of a distributed run.

    The speed is the first measure that all ranks have. The local one is preferred, because it
    excludes the time spent waiting for other ranks.
    """
    units = {"local_batches_per_second": "validation batches/s"} | _SPEED_UNITS
    shared_keys = (key for key in units if all(key in run.keys(rank) for rank in run.ranks))
    speed_key = next(shared_keys, "")
    stats = []
    for rank, state in run.journals.states().items():
        speeds = run.curve(speed_key, rank).finite().values
        stats.append(
            RankStats(
                rank=rank,
                status=state.status,
                speed=median(speeds) if len(speeds) else None,
                unit=units.get(speed_key, ""),
                peak_memory=state.summary.peak_memory,
            )
        )
    return stats


@rule("straggler")
def detect_straggler(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a rank of a distributed run that is more than 25% slower than the others."""
    if len(run.ranks) < 2:
        return None
    rank_stats = compute_rank_stats(run)
    speeds = sorted((stats.speed, stats.rank) for stats in rank_stats if stats.speed is not None)
    if len(speeds) < 2:
        return None
    slowest_speed, slowest_rank = speeds[0]
    typical_speed = statistics.median(speed for speed, _ in speeds[1:])
    if slowest_speed >= 0.75 * typical_speed:
        return None
    return Finding(
        kind="straggler",
        step=None,
        message=(
            f"Rank {slowest_rank} is a straggler: {format_number(slowest_speed)} "
            f"{rank_stats[0].unit} against {format_number(typical_speed)} on the others, which "
            "wait for it at every step."
        ),
        advice=Advice("Check that machine's power, heat and other programs, or train without it."),
    )
