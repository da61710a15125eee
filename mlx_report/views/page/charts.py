"""The charts of the HTML page, as JSON data for its script."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlx_report.analysis import comparability
from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.findings.curves import get_training_curve
from mlx_report.analysis.monitored_metrics import list_metric_keys
from mlx_report.analysis.trials import find_best_so_far, get_progress, is_paused
from mlx_report.runs.run import StoredRun
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_significant
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, find_loss_key, infer_mode, infer_split
from mlx_report.views.columns import build_columns
from mlx_report.views.metric_groups import group_keys
from mlx_report.views.wording import format_setting

_MAX_CHARTS = 120
_MAX_SETTING_CHARTS = 12
_POINT_BUDGET = 40_000  # For the whole page, at about 40 bytes a point.
_MIN_POINTS_PER_LINE = 12
_MAX_POINTS_PER_LINE = 3000
_MAIN_CHART_WEIGHT = 12  # The loss and the monitored metric get this many times more points.
_OVERVIEW_SECTION = ""  # The charts at the top of the page have no section heading.


class _ChartPlan(NamedTuple):
    """Where a line chart goes, and which metrics it has."""

    section: str
    title: str
    keys: list[str]


@dataclass(frozen=True, kw_only=True)
class PageCharts:
    """The chart data of a page.

    Attributes:
        charts: The data of each chart, in page order.
        single_values: For each metric that was logged only once and so has no chart, its value
            in each run.
        omitted_count: The number of charts that did not fit.
    """

    charts: list[dict[str, Any]]
    single_values: dict[str, list[float | None]]
    omitted_count: int


def collect_charts(comparison: Comparison) -> PageCharts:
    """Build the line charts of the runs' metrics, and a scatter plot for each differing setting."""
    runs = comparison.ranked
    keys = list_metric_keys(runs)
    loss_keys = {run.journals.history().loss_key("train") for run in runs}
    loss_keys.add(find_loss_key(keys, "validation"))
    single_values = _find_single_values(runs, [key for key in keys if key not in loss_keys])
    # Scores from different data have no common axis. The table gives each a column instead.
    charted_keys = [
        key for key in keys if key not in single_values and len(build_columns(runs, [key])) == 1
    ]
    plans = [
        _ChartPlan(section, title, chart_keys)
        for section, keys_by_title in group_keys(charted_keys).items()
        for title, chart_keys in keys_by_title.items()
    ]
    monitored_key = runs[0].objective.key if runs[0].objective else None
    plans = _move_main_charts_to_overview(plans, monitored_key, loss_keys)
    charts = _build_line_charts(runs, plans[:_MAX_CHARTS], loss_keys)
    setting_charts = _build_setting_charts(comparison)
    after_losses = sum(chart["section"] in (_OVERVIEW_SECTION, "Loss") for chart in charts)
    charts[after_losses:after_losses] = setting_charts[:_MAX_SETTING_CHARTS]
    omitted_count = len(plans[_MAX_CHARTS:]) + len(setting_charts[_MAX_SETTING_CHARTS:])
    return PageCharts(charts=charts, single_values=single_values, omitted_count=omitted_count)


def _find_single_values(runs: list[StoredRun], keys: list[str]) -> dict[str, list[float | None]]:
    """Return each run's value for the keys that no run logged more than once."""
    single_values = {}
    for key in keys:
        series = [run.curve(key).values for run in runs]
        if max(map(len, series)) <= 1:
            single_values[key] = [float(values[0]) if len(values) else None for values in series]
    return single_values


def _move_main_charts_to_overview(
    plans: list[_ChartPlan], monitored_key: str | None, loss_keys: set[str | None]
) -> list[_ChartPlan]:
    """Move the charts of the monitored metric and the loss, or else the first one, to the top.

    A monitored answer loss joins the loss chart, as it does in the terminal.
    """
    loss_plan = next((plan for plan in plans if not loss_keys.isdisjoint(plan.keys)), None)
    if loss_plan and monitored_key == VAL_ANSWER_LOSS.key:
        other_plans = [plan for plan in plans if plan.keys != [VAL_ANSWER_LOSS.key]]
        if len(other_plans) < len(plans):
            plans = other_plans
            loss_plan.keys.append(VAL_ANSWER_LOSS.key)
    main_plans = [plan for plan in plans if monitored_key in plan.keys]
    main_plans += [plan for plan in plans if plan is loss_plan and plan not in main_plans]
    if not main_plans:
        main_plans = plans[:1]
    overview = [plan._replace(section=_OVERVIEW_SECTION) for plan in main_plans]
    return overview + [plan for plan in plans if plan not in main_plans]


def _build_line_charts(
    runs: list[StoredRun], plans: list[_ChartPlan], loss_keys: set[str | None]
) -> list[dict[str, Any]]:
    """Build the planned charts, dividing the page's budget of points among their lines."""
    main_keys = loss_keys | {run.objective.key for run in runs if run.objective}
    weighted_plans = [
        (plan, 1 if main_keys.isdisjoint(plan.keys) else _MAIN_CHART_WEIGHT) for plan in plans
    ]
    total_weight = len(runs) * sum(weight * len(plan.keys) for plan, weight in weighted_plans)
    charts = []
    for plan, weight in weighted_plans:
        share = _POINT_BUDGET * weight // total_weight
        max_points = min(max(share, _MIN_POINTS_PER_LINE), _MAX_POINTS_PER_LINE)
        charts.append(_build_line_chart(runs, plan, max_points))
    return charts


def _build_line_chart(runs: list[StoredRun], plan: _ChartPlan, max_points: int) -> dict[str, Any]:
    section, title, keys = plan
    return {
        "section": section,
        "title": title,
        "keys": keys,
        "isSampled": any(run.journals.history().is_system_metric(keys[0]) for run in runs),
        "isLinear": section in ("Speed", "Memory", "Machine") or title == "epoch",
        "shouldFall": title == "grad_norm" or all(infer_mode(key) == "min" for key in keys),
        "lines": [
            {"run": index, "key": key} | _build_line(run, key, max_points)
            for index, run in enumerate(runs)
            for key in keys
            if len(run.curve(key).steps)
        ],
    }


def _build_line(run: StoredRun, key: str, max_points: int) -> dict[str, Any]:
    """Return a metric's downsampled points, with its best point and the means for smoothing."""
    curve = run.curve(key)
    if run.journals.history().is_system_metric(key):
        curve = _interpolate_training_steps(curve, get_training_curve(run))
    downsampled = downsample(curve, max_points)
    line = _curve_to_json(downsampled, has_times=run.has_times)
    line["isValidation"] = infer_split(key) == "validation"
    if len(downsampled.steps) < len(curve.steps):
        # A downsampled curve has only the extremes, so smoothing it would give wrong values.
        means, counts = _compute_bin_means(curve.finite(), max_points // 3)
        line["stored"] = len(curve.steps)
        line["means"] = _curve_to_json(means, has_times=run.has_times) | {"counts": counts}
    best = run.best
    if best and best.key == key:
        best_point = curve.where(curve.steps == best.step)
        line["best"] = _curve_to_json(best_point, has_times=run.has_times)
    return line


def _interpolate_training_steps(samples: Curve, training: Curve) -> Curve:
    """Give each sample of a system metric, which has only a time, the step reached by then."""
    seconds = np.maximum.accumulate(np.append(0, training.seconds))
    steps = np.append(0, training.steps)
    return samples._replace(steps=np.interp(samples.seconds, seconds, steps).astype(np.int64))


def _compute_bin_means(curve: Curve, max_bins: int) -> tuple[Curve, list[int]]:
    """Average consecutive points in bins, and return the means and the size of each bin."""
    starts = np.arange(0, len(curve.steps), len(curve.steps) // max_bins + 1)
    counts = np.diff(starts, append=len(curve.steps))
    with np.errstate(over="ignore"):
        steps, values, seconds = (np.add.reduceat(column, starts) / counts for column in curve)
    return Curve(steps.round().astype(np.int64), values, seconds), counts.tolist()


def _curve_to_json(curve: Curve, *, has_times: bool) -> dict[str, Any]:
    return {
        "steps": curve.steps.tolist(),
        "minutes": _round_values(curve.seconds / 60) if has_times else None,
        "values": _round_values(curve.values),
    }


def _round_values(values: Floats) -> list[float | None]:
    """Round to six digits, more than a chart shows. A non-finite value becomes None, a gap."""
    return [
        float(format_significant(value, 6)) if abs(value) < np.inf else None
        for value in values.tolist()
    ]


def _build_setting_charts(comparison: Comparison) -> list[dict[str, Any]]:
    """Build a scatter plot of the runs' best values against each setting that differs."""
    runs = comparison.ranked
    bests, extent = _find_comparable_bests(runs)
    if sum(map(bool, bests)) < 2 or runs[0].best is None or comparison.ranking.mismatches:
        return []
    charts = []
    for name, values in comparability.find_readable_differences(runs).items():
        if name == "sample_prompt":
            continue
        is_numeric = all(type(value) in (int, float) for value in values)
        points = [
            {
                "run": index,
                "x": value if is_numeric else format_setting(value),
                "y": best[1],
                "step": best[0],
            }
            for index, (value, best) in enumerate(zip(values, bests, strict=True))
            if best
        ]
        title = f"best {runs[0].best.key}{extent} by {name}"
        charts.append({"section": "Result by setting", "title": title, "results": points})
    return charts


def _find_comparable_bests(runs: list[StoredRun]) -> tuple[list[tuple[int, float] | None], str]:
    """Return each run's best step and value, up to the point where the first trial was stopped.

    The second item names that point for a title. It is empty if no trial was stopped.
    """
    share = min((get_progress(run) for run in runs if is_paused(run)), default=None)
    if share is None:
        return [(run.best.step, run.best.value) if run.best else None for run in runs], ""
    steps = [math.ceil(share * run.training_config.iters) for run in runs]
    point = f"step {steps[0]:,}" if len(set(steps)) == 1 else f"{float(share):.0%} of the steps"
    return list(map(find_best_so_far, runs, steps)), f" up to {point}"
