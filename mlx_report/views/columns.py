"""Metric columns for a table of runs. Scores from different data or scorers never share one."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mlx_report.analysis.monitored_metrics import MetricSummary, summarize_metric
from mlx_report.analysis.stored_results import read_evaluation
from mlx_report.runs.results import Drift, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import EVAL_METRICS


class MetricColumn(NamedTuple):
    """One metric, for a set of runs whose values are comparable.

    Attributes:
        runs: The runs that have a cell in this column, as an ordered set.
        source: The data and scorer behind the values. Empty if the metric has only one column.
    """

    heading: str
    key: str
    runs: dict[StoredRun, None]
    source: str = ""

    @property
    def legend(self) -> str:
        """A sentence that says which data the column was measured on."""
        return f"{self.heading} was measured on {self.source}."

    def summarize(self, run: StoredRun) -> MetricSummary | None:
        """Return the run's last and best values, or None if it has no cell in this column."""
        return summarize_metric(run, self.key) if run in self.runs else None


def build_columns(runs: list[StoredRun], keys: Iterable[str]) -> list[MetricColumn]:
    """Build a column for each metric, or several if the runs measured it in different ways."""
    return [column for key in keys for column in _build_metric_columns(runs, key)]


def _build_metric_columns(runs: list[StoredRun], key: str) -> list[MetricColumn]:
    if key in EVAL_METRICS and len(runs) > 1:
        columns = _split_by_scale(runs, key)
        if len(columns) > 1:
            return columns
    return [MetricColumn(heading=key, key=key, runs=dict.fromkeys(runs))]


def _split_by_scale(runs: list[StoredRun], key: str) -> list[MetricColumn]:
    """Build a numbered column for each group of runs whose values of an `eval` metric compare."""
    columns: dict[Hashable, MetricColumn] = {}
    for run in runs:
        if len(run.curve(key).steps) == 0:
            continue
        scale, source = _identify_scale(run, key)
        if scale not in columns:
            heading = f"{key} [{len(columns) + 1}]"
            columns[scale] = MetricColumn(heading=heading, key=key, runs={}, source=source)
        columns[scale].runs[run] = None
    return list(columns.values())


def _identify_scale(run: StoredRun, key: str) -> tuple[Hashable, str]:
    """Return an identifier and a description of how a metric's latest value was measured."""
    metric = EVAL_METRICS[key]
    evaluation = read_evaluation(run, int(run.curve(key).steps[-1]))
    results = evaluation.get_results(metric.kind) if evaluation else None
    if evaluation is None or results is None:
        return None, "the data that the run logged"
    measurement = evaluation.measure(metric)
    if isinstance(results, Drift):
        return measurement.scale, f"{len(measurement):,} {results.source}"
    source = f"{format_count(len(measurement), 'row')} of {results.file}"
    if isinstance(results, TaskScores):
        source += f", {results.scorer}"
    return measurement.scale, source
