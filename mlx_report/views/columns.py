"""Metrics for a table of runs. Scores of different rows or scorers never share a column."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mlx_report.analysis import stored
from mlx_report.analysis.monitored_metrics import MetricSummary, summarize_metric
from mlx_report.runs.results import Drift, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import EVAL_METRICS


class Column(NamedTuple):
    """One key, for the runs whose values of it compare. If it has several, `about` tells which."""

    heading: str
    key: str
    runs: dict[StoredRun, None]  # an ordered set
    about: str = ""

    @property
    def legend(self) -> str:
        return f"{self.heading} is on {self.about}."

    def cell(self, run: StoredRun) -> MetricSummary | None:
        return summarize_metric(run, self.key) if run in self.runs else None


def build_columns(runs: list[StoredRun], keys: Iterable[str]) -> list[Column]:
    return [column for key in keys for column in _columns_of(runs, key)]


def _columns_of(runs: list[StoredRun], key: str) -> list[Column]:
    if key not in EVAL_METRICS or len(runs) < 2:
        return [Column(key, key, dict.fromkeys(runs))]
    by_scale: dict[Hashable, Column] = {}
    for run in (run for run in runs if len(run.curve(key).steps)):
        scale, about = _scale_of(run, key)
        heading = f"{key} [{len(by_scale) + 1}]"
        by_scale.setdefault(scale, Column(heading, key, {}, about)).runs[run] = None
    return list(by_scale.values()) if len(by_scale) > 1 else [Column(key, key, dict.fromkeys(runs))]


def _scale_of(run: StoredRun, key: str) -> tuple[Hashable, str]:
    metric, evaluated = (
        EVAL_METRICS[key],
        stored.read_evaluation(run, int(run.curve(key).steps[-1])),
    )
    results = evaluated.get_results(metric.kind) if evaluated else None
    if evaluated is None or results is None:
        return None, "as logged"
    measurement = evaluated.measure(metric)
    if isinstance(results, Drift):
        return measurement.scale, f"{len(measurement):,} {results.source}"
    about = f"{format_count(len(measurement), 'row')} of {results.file}"
    return measurement.scale, f"{about}, {results.scorer}" if isinstance(
        results, TaskScores
    ) else about
