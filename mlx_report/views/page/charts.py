"""The page's charts, as data for its script."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.arrays import Floats
from ...core.objective import loss_key, split_of, usual_mode
from ...findings.comparison import Comparison
from ...judge.objectives import all_keys
from ...store.history import Curve
from ...store.run import Run
from ...store.thinning import thin
from ..columns import columns
from ..groups import group
from ..wording import setting

MAX_CHARTS = 120
_MOST_SETTINGS = 12
_POINTS = 40_000  # in the whole page, at about 40 bytes each
_POINTS_PER_LINE = (12, 3000)
_MAIN_WEIGHT = 12  # A line of the loss or the objective gets so many times the others' points.


@dataclass(frozen=True)
class Charts:
    """`left_out` counts the charts that there was no room for."""

    charts: list[dict[str, Any]]
    single_values: dict[str, list[float | None]]  # keys reported once, by run
    left_out: int


def collect_charts(comparison: Comparison) -> Charts:
    runs, keys = comparison.ranked, all_keys(comparison.ranked)
    losses = {loss_key(keys, "train"), loss_key(keys, "validation")}
    single = {}
    scales = {key: columns(runs, [key]) for key in keys}
    for key in keys:
        series = [run.curve(key).values for run in runs]
        if max(map(len, series)) <= 1 and key not in losses:
            single[key] = [float(values[0]) if len(values) else None for values in series]
    # Scores of different rows have columns of their own in the table, and no common axis.
    grouped = group(key for key in keys if key not in single and len(scales[key]) == 1)
    planned = [(name, *chart) for name, charts in grouped.items() for chart in charts.items()]
    main = losses | {run.objective.key for run in runs if run.objective}
    shown = planned[:MAX_CHARTS]
    weights = [1 if main.isdisjoint(members) else _MAIN_WEIGHT for _, _, members in shown]
    total = len(runs) * sum(w * len(chart[2]) for w, chart in zip(weights, shown, strict=True))
    charts = [
        _curves(runs, *chart, int(np.clip(_POINTS * weight // total, *_POINTS_PER_LINE)))
        for weight, chart in zip(weights, shown, strict=True)
    ]
    after_the_losses = sum(chart["section"] == "Loss" for chart in charts)
    charts[after_the_losses:after_the_losses] = _results_by_setting(comparison)
    return Charts(charts, single, len(planned[MAX_CHARTS:]))


def _curves(runs: list[Run], section: str, title: str, keys: list[str], points: int) -> Any:
    return {
        "section": section,
        "title": title,
        "keys": keys,
        "isSampled": any(run.journals.history().is_sample(keys[0]) for run in runs),
        "isLinear": section in ("Speed", "Memory", "Machine") or title == "epoch",
        "shouldFall": title == "grad_norm" or all(usual_mode(key) == "min" for key in keys),
        "lines": [
            {"run": index, "key": key} | _line(run, key, points)
            for index, run in enumerate(runs)
            for key in keys
            if len(run.curve(key).steps)
        ],
    }


def _line(run: Run, key: str, points: int) -> dict[str, Any]:
    whole, is_timed = run.curve(key), run.has_times
    drawn = thin(whole, points)
    line = _points(drawn, is_timed) | {"isValidation": split_of(key) == "validation"}
    if len(drawn.steps) < len(whole.steps):
        means, counts = _means(whole.finite(), points // 3)
        line |= {"stored": len(whole.steps), "means": _points(means, is_timed) | {"counts": counts}}
    if (best := run.best) and key == best.key:
        line["best"] = _points(whole.where(whole.steps == best.step), is_timed)
    return line


def _points(curve: Curve, is_timed: bool) -> dict[str, Any]:
    minutes = _short(curve.seconds / 60) if is_timed else None
    return {"steps": curve.steps.tolist(), "minutes": minutes, "values": _short(curve.values)}


def _means(curve: Curve, most: int) -> tuple[Curve, list[int]]:
    """Of stretches of the whole curve, for smoothing. A thinned curve has only its extremes."""
    starts = np.arange(0, len(curve.steps), len(curve.steps) // most + 1)
    counts = np.diff(starts, append=len(curve.steps))
    with np.errstate(over="ignore"):
        steps, values, seconds = (np.add.reduceat(column, starts) / counts for column in curve)
    return Curve(steps.round().astype(np.int64), values, seconds), counts.tolist()


def _results_by_setting(comparison: Comparison) -> list[dict[str, Any]]:
    bests = [run.best for run in comparison.ranked]
    if sum(map(bool, bests)) < 2 or not bests[0] or comparison.contest.unlike:
        return []
    differences = [each for each in comparison.differences.items() if each[0] != "sample_prompt"]
    charts = []
    for name, values in differences[:_MOST_SETTINGS]:
        is_numeric = all(type(value) in (int, float) for value in values)
        results = [
            {"run": index, "x": value if is_numeric else setting(value), "y": best.value}
            for index, (value, best) in enumerate(zip(values, bests, strict=True))
            if best
        ]
        title = f"best {bests[0].key} by {name}"
        charts.append({"section": "Result by setting", "title": title, "results": results})
    return charts


def _short(values: Floats) -> list[float | None]:
    """Six digits are more than a chart shows. None is a gap."""
    return [float(f"{value:.6g}") if abs(value) < np.inf else None for value in values.tolist()]
