"""The page's charts, as data for its script."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.findings.curves import get_training_curve
from mlx_report.analysis.monitored_metrics import list_metric_keys
from mlx_report.runs.run import StoredRun
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_significant
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, find_loss_key, infer_mode, infer_split
from mlx_report.views.columns import build_columns
from mlx_report.views.groups import group_keys
from mlx_report.views.wording import setting

MAX_CHARTS = 120
_MOST_SETTINGS = 12
_POINTS = 40_000  # in the whole page, at about 40 bytes each
_POINTS_PER_LINE = (12, 3000)
_MAIN_WEIGHT = 12  # A line of the loss or the objective gets so many times the others' points.

_Planned = tuple[str, str, list[str]]  # a section, a title and keys


@dataclass(frozen=True)
class Charts:
    """`left_out` counts the charts that there was no room for."""

    charts: list[dict[str, Any]]  # Those of the first screen have no section.
    single_values: dict[str, list[float | None]]  # keys reported once, by run
    left_out: int


def collect_charts(comparison: Comparison) -> Charts:
    runs, keys = comparison.ranked, list_metric_keys(comparison.ranked)
    losses = {run.journals.history().loss_key("train") for run in runs}
    losses.add(find_loss_key(keys, "validation"))
    single = {}
    scales = {key: build_columns(runs, [key]) for key in keys}
    for key in keys:
        series = [run.curve(key).values for run in runs]
        if max(map(len, series)) <= 1 and key not in losses:
            single[key] = [float(values[0]) if len(values) else None for values in series]
    # Scores of different rows have columns of their own in the table, and no common axis.
    grouped = group_keys(key for key in keys if key not in single and len(scales[key]) == 1)
    planned = [(name, *chart) for name, charts in grouped.items() for chart in charts.items()]
    objective = runs[0].objective.key if runs[0].objective else None
    planned = _with_the_main_ones_first(planned, objective, losses)
    main = losses | {run.objective.key for run in runs if run.objective}
    shown = planned[:MAX_CHARTS]
    weights = [1 if main.isdisjoint(members) else _MAIN_WEIGHT for _, _, members in shown]
    total = len(runs) * sum(w * len(chart[2]) for w, chart in zip(weights, shown, strict=True))
    charts = [
        _curves(runs, *chart, int(np.clip(_POINTS * weight // total, *_POINTS_PER_LINE)))
        for weight, chart in zip(weights, shown, strict=True)
    ]
    by_setting = _results_by_setting(comparison)
    after_the_losses = sum(chart["section"] in ("", "Loss") for chart in charts)
    charts[after_the_losses:after_the_losses] = by_setting[:_MOST_SETTINGS]
    return Charts(charts, single, len(planned[MAX_CHARTS:] + by_setting[_MOST_SETTINGS:]))


def _with_the_main_ones_first(
    planned: list[_Planned], objective: str | None, losses: set[str | None]
) -> list[_Planned]:
    """The objective's and the loss's. The answers' loss joins the others, as in the terminal."""
    of_losses = next((keys for _, _, keys in planned if not losses.isdisjoint(keys)), None)
    answers = [VAL_ANSWER_LOSS.key]
    if [objective] == answers and of_losses and any(keys == answers for _, _, keys in planned):
        planned = [each for each in planned if each[2] != answers]
        of_losses += answers
    main = [each for each in planned if objective in each[2]]
    main += [each for each in planned if each[2] is of_losses and each not in main]
    main = main or planned[:1]
    return [("", *each[1:]) for each in main] + [each for each in planned if each not in main]


def _curves(runs: list[StoredRun], section: str, title: str, keys: list[str], points: int) -> Any:
    return {
        "section": section,
        "title": title,
        "keys": keys,
        "isSampled": any(run.journals.history().is_system_metric(keys[0]) for run in runs),
        "isLinear": section in ("Speed", "Memory", "Machine") or title == "epoch",
        "shouldFall": title == "grad_norm" or all(infer_mode(key) == "min" for key in keys),
        "lines": [
            {"run": index, "key": key} | _line(run, key, points)
            for index, run in enumerate(runs)
            for key in keys
            if len(run.curve(key).steps)
        ],
    }


def _line(run: StoredRun, key: str, points: int) -> dict[str, Any]:
    whole, is_timed = run.curve(key), run.has_times
    if run.journals.history().is_system_metric(key):
        whole = _at_training_steps(whole, get_training_curve(run))
    drawn = downsample(whole, points)
    line = _points(drawn, is_timed) | {"isValidation": infer_split(key) == "validation"}
    if len(drawn.steps) < len(whole.steps):
        means, counts = _means(whole.finite(), points // 3)
        line |= {"stored": len(whole.steps), "means": _points(means, is_timed) | {"counts": counts}}
    if (best := run.best) and key == best.key:
        line["best"] = _points(whole.where(whole.steps == best.step), is_timed)
    return line


def _at_training_steps(samples: Curve, training: Curve) -> Curve:
    """A sample of the machine has only its time."""
    seconds, steps = np.append(0, training.seconds), np.append(0, training.steps)
    reached = np.interp(samples.seconds, np.maximum.accumulate(seconds), steps)
    return samples._replace(steps=reached.astype(np.int64))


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
    if sum(map(bool, bests)) < 2 or not bests[0] or comparison.ranking.mismatches:
        return []
    differences = [each for each in comparison.differences.items() if each[0] != "sample_prompt"]
    charts = []
    for name, values in differences:
        is_numeric = all(type(value) in (int, float) for value in values)
        results = [
            {
                "run": index,
                "x": value if is_numeric else setting(value),
                "y": best.value,
                "step": best.step,
            }
            for index, (value, best) in enumerate(zip(values, bests, strict=True))
            if best
        ]
        title = f"best {bests[0].key} by {name}"
        charts.append({"section": "Result by setting", "title": title, "results": results})
    return charts


def _short(values: Floats) -> list[float | None]:
    """Six digits are more than a chart shows. None is a gap."""
    return [float(format_significant(v, 6)) if abs(v) < np.inf else None for v in values.tolist()]
