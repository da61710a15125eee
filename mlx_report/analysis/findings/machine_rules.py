"""Findings about speed, memory and the machine."""

import math
import re
import statistics
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import Curves, level, quarters
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_number
from mlx_report.utils.system.memory import TOO_MANY_BUFFERS, is_out_of_memory

_SPEEDS = {"tokens_per_second": "tokens/s", "iterations_per_second": "steps/s"}
_SWAP_GB = 1.0
_LARGE_CACHE_GB = 2.0
_OUT_OF_TIME = re.compile(r"Impacting ?Interactivity|GPU Timeout")
_SHORTEST_SECONDS = 30  # Over less, any other program's burst of work looks like a slowdown.


def _highest(run: StoredRun, key: str, since: float = -math.inf) -> float:
    curve = run.curve(key).finite()
    return float(curve.values[curve.seconds >= since].max(initial=-math.inf))


def power_state(run: StoredRun) -> str | None:
    """The state that most of the run was made in, where it was sampled."""
    usual = {
        name: level(values)
        for name in ("low_power_mode", "on_battery")
        if len(values := run.curve(f"system/{name}").finite().values)
    }
    if not usual:
        return None
    source = "on battery" if usual.get("on_battery") else "on mains power"
    return f"{source} in low power mode" if usual.get("low_power_mode") else source


@rule()
def slowdown(run: StoredRun, curves: Curves) -> Finding | None:
    key = next((key for key in _SPEEDS if key in run.keys()), None)
    speed = run.curve(key or "").finite().where(slice(1, None))  # The first includes compiling.
    summary = run.summary
    brief = (summary.step or 0) < _SHORTEST_SECONDS * (summary.iterations_per_second or 0)
    if key is None or len(speed.values) < 8 or brief:
        return None
    first, *_, last = quarters(speed.values)
    before, after = level(first), level(last)
    if not 0 <= after < 0.7 * before or np.quantile(last, 0.75) >= np.quantile(first, 0.25):
        return None
    # The point that best divides the reports into a fast stretch and a slow one.
    at = min(int(np.cumsum(speed.values - (before + after) / 2).argmax()) + 1, len(speed.steps) - 1)
    causes = _causes(run, since=float(speed.seconds[at - 1]))
    explained = f" Meanwhile {' and '.join(causes)}." if causes else ""
    return Finding(
        "slowdown",
        int(speed.steps[at]),
        f"Speed fell from {format_number(before)} to {format_number(after)} {_SPEEDS[key]}, around step "
        f"{speed.steps[at]:,}.{explained}",
        Advice(" ".join(causes.values()) or "Check for other programs, heat, and longer examples."),
    )


def _causes(run: StoredRun, since: float) -> dict[str, str]:
    """What the machine's samples show from a moment on, each with its remedy."""
    swap = _highest(run, "system/swap_growth", since)
    shown = {
        f"swap grew by {format_number(swap)} GB": (swap >= _SWAP_GB, "Use smaller batches."),
        "memory was under pressure": (
            _highest(run, "system/memory_pressure", since) >= 2,
            "Close other programs.",
        ),
        "the machine was under thermal pressure": (
            _highest(run, "system/thermal_pressure", since) >= 1,
            "Give it air.",
        ),
        "it ran on battery": (_highest(run, "system/on_battery", since) >= 1, "Plug it in."),
        "low power mode was on": (
            _highest(run, "system/low_power_mode", since) >= 1,
            "Turn low power mode off.",
        ),
    }
    return {cause: remedy for cause, (seen, remedy) in shown.items() if seen}


@rule()
def memory_growth(run: StoredRun, curves: Curves) -> Finding | None:
    for key in ("active_memory", "peak_memory", "cache_memory", "system/active_memory"):
        curve = run.curve(key).finite()
        if len(curve.values) < 8:
            continue
        levels = [level(quarter) for quarter in quarters(curve.values)]
        growth = levels[-1] - levels[0]
        # A longer batch raises memory once. A leak raises it all the time.
        steady = all(later - earlier > 0.15 * growth for earlier, later in pairwise(levels))
        if steady and growth > max(0.2 * levels[0], 0.25):
            return Finding(
                "memory_growth",
                run.summary.step,
                f"Memory ({key}) grew steadily from {format_number(levels[0])} GB to "
                f"{format_number(levels[-1])} GB.",
                Advice(
                    "Look for arrays kept from step to step. If it is the cache, call "
                    "mx.clear_cache."
                ),
            )
    return None


@rule()
def swapping(run: StoredRun, curves: Curves) -> Finding | None:
    swap = _highest(run, "system/swap_growth")
    if swap < _SWAP_GB:
        return None
    message = f"The machine's swap grew by {format_number(swap)} GB during the run."
    active, limit = (_highest(run, f"system/{k}") for k in ("active_memory", "working_set_limit"))
    if limit > 0 and active > 0:
        message += f" MLX held up to {format_number(active)} GB, of a working set of {format_number(limit)} GB."
    by_flags = "Lower --batch-size or --max-seq-length, or use --grad-checkpoint."
    remedy = by_flags if advice.has_flags(run) else "Use smaller batches or shorter sequences."
    return Finding("swapping", None, message, Advice(remedy))


@rule()
def large_cache(run: StoredRun, curves: Curves) -> Finding | None:
    for prefix in ("", "system/"):
        cache, active = (_highest(run, f"{prefix}{kind}_memory") for kind in ("cache", "active"))
        if active > 0 and cache > max(3 * active, _LARGE_CACHE_GB):
            return Finding(
                "large_cache",
                None,
                f"MLX's cache of freed memory reached {format_number(cache)} GB, beside {format_number(active)} "
                "GB in use. The peak memory does not show it, and it can make the machine swap.",
                Advice(
                    "Batches of many lengths fill it. A lower --max-seq-length makes them fewer."
                    if advice.has_flags(run)
                    else "Call mx.set_cache_limit, or mx.clear_cache after each step."
                ),
            )
    return None


@rule()
def crash(run: StoredRun, curves: Curves) -> Finding | None:
    if run.status not in ("crashed", "failed"):
        return None
    readings = [
        f"{label} {format_number(values[-1])}{unit}"
        for key, label, unit in (
            (run.journals.history().loss_key("train") or "loss", "loss", ""),
            ("tokens_per_second", "speed", " tokens/s"),
            ("peak_memory", "peak memory", " GB"),
            ("system/free_memory", "free memory", " GB"),
            ("system/battery_percent", "battery", "%"),
        )
        if len(values := run.series(key)[1])
    ]
    step = run.summary.step
    when = "before its first report" if step is None else f"after step {step:,}"
    dead = [
        str(rank) for rank, state in run.journals.states().items() if state.status == run.status
    ]
    who = f"Rank {' and '.join(dead)}" if len(run.ranks) > len(dead) else "The run"
    message = f"{who} {run.status} {when}{f': {run.reason}' if run.reason else ''}".rstrip(".")
    last = f" Last readings: {', '.join(readings)}." if readings else ""
    return Finding("crash", step, f"{message}.{last}", _after_a_crash(run))


def _after_a_crash(run: StoredRun) -> Advice:
    """A resume cannot change the batch or the length, so advice to lower them is for a new run."""
    going_on, is_log = advice.going_on(run), advice.get_run_origin(run).endswith("log")
    if run.reason is None:
        cause = "It was killed, lost power, or Metal aborted it for lack of memory."
    elif TOO_MANY_BUFFERS.search(run.reason):
        words = (
            "Metal ran out of buffers, and not of memory, so a smaller batch will not help. "
            "Something keeps small arrays alive or unevaluated from step to step: update MLX and "
            "the trainer, and evaluate all state at each step. A restart begins the count anew."
        )
        return Advice.combine(words, going_on)
    elif is_out_of_memory(run.reason) or _OUT_OF_TIME.search(run.reason):
        cause = "Metal ran out of memory or time."
    elif is_log and run.status == "crashed":
        return Advice.combine("It was killed, or the log is incomplete.", going_on)
    else:
        return Advice.combine("Mend the cause.", going_on or "Then run it again.")
    if not advice.has_flags(run):
        return Advice.combine(cause, "If it was memory, use smaller batches.", going_on)
    if run.reason is None and going_on:
        return Advice.combine(cause, going_on)
    smaller = "start a new run with the flags that `mlx_report check --fit` finds"
    if run.recipe.grad_checkpoint:
        return Advice.combine(cause, f"Close other programs, or {smaller}.")
    less = f"--grad-checkpoint needs less memory; if that is not enough, {smaller}."
    return Advice.combine(cause, less, advice.going_on(run, "--grad-checkpoint"))


class RankFigures(NamedTuple):
    """One rank's row in a table. `unit` is that of its speed."""

    rank: int
    status: str
    speed: float | None
    unit: str
    peak_memory: float | None


def compute_rank_stats(run: StoredRun) -> list[RankFigures]:
    """Speed is by the first measure that the ranks have. The local one leaves out waiting."""
    units = {"local_batches_per_second": "validation batches/s"} | _SPEEDS
    key = next((k for k in units if all(k in run.keys(rank) for rank in run.ranks)), "")
    return [
        RankFigures(
            rank,
            state.status,
            level(values) if len(values := run.curve(key, rank).finite().values) else None,
            units.get(key, ""),
            state.summary.peak_memory,
        )
        for rank, state in run.journals.states().items()
    ]


@rule()
def straggler(run: StoredRun, curves: Curves) -> Finding | None:
    figures = compute_rank_stats(run) if len(run.ranks) > 1 else []
    speeds = sorted((each.speed, each.rank) for each in figures if each.speed is not None)
    if len(speeds) < 2:
        return None
    (slowest, rank), others = speeds[0], statistics.median(speed for speed, _ in speeds[1:])
    if slowest >= 0.75 * others:
        return None
    return Finding(
        "straggler",
        None,
        f"Rank {rank} is a straggler: {format_number(slowest)} {figures[0].unit} against "
        f"{format_number(others)} on the others, which wait for it at every step.",
        Advice("Check that machine's power, heat and other programs, or leave it out."),
    )
