"""An evaluation's results go to the run that made the weights, and on to its trackers."""

import math
import time
from pathlib import Path
from typing import Any

from mlx_report.analysis.stored import read_evaluations
from mlx_report.evaluation.evaluator import ModelResult
from mlx_report.runs.events import Entry, Report
from mlx_report.runs.journal import add_to_ended_run
from mlx_report.runs.results import encode_results
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import hash_json
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.metrics import DRIFT, NLL, SCORE, ResultKind


def store_result(result: ModelResult) -> StoredRun | None:
    """The run that now has the result, if there is one."""
    run = result.adapter.run if result.adapter else None
    evaluation, figures = result.evaluation, result.evaluation.metric_means()
    if run is None or evaluation.step is None or not math.isfinite(figures[NLL]):
        return None
    if not result.is_as_trained:
        warn(f"the result is not kept with {run.path}, since it is on another base model")
        return None
    entries: list[Entry] = []
    files: list[tuple[Path, bytes]] = []
    for metric in (NLL, SCORE, DRIFT):
        results: Any = evaluation.get_results(metric.kind)
        if results is not None:
            source = _source(result, metric.kind)
            if _first_base(run, metric.kind) not in (None, results.basis.base):
                source = hash_json([source, results.basis.base])  # It has other stop tokens.
            ids = sorted(evaluation.measure(metric).parts)
            about = {"source": source, "basis": hash_json([source, ids]), "examples": len(ids)}
            scored, file = encode_results(run.path, evaluation.step, metric.kind, results, **about)
            entries.append(scored)
            files += file
    values = {metric.key: value for metric, value in figures.items()}
    try:
        add_to_ended_run(run.path, [*entries, Report(evaluation.step, time.time(), values)], files)
    except (OSError, UsageError) as error:
        warn(f"the result is not kept with {run.path} ({describe_error(error)})")
        return None
    return run


def _source(result: ModelResult, kind: ResultKind) -> str:
    """The file of rows and the way of scoring, however many of the rows were taken."""
    dataset, scoring = result.task.dataset, result.task.scoring
    task, drift = result.evaluation.task, result.evaluation.drift
    if kind == "drift" and drift:
        return hash_json([each.prompt for each in drift.prompts])
    if kind == "task" and task:
        how = [task.scorer, task.scorer_version, scoring.max_tokens]
        return hash_json([dataset.checksum, *how, scoring.template_options])
    return hash_json([dataset.checksum, dataset.is_masked, dataset.batching.max_length])


def _first_base(run: StoredRun, kind: ResultKind) -> str | None:
    """That which the run's earliest results of a kind were measured on."""
    stored: list[Any] = [each.get_results(kind) for each in read_evaluations(run)]
    bases = [each.basis.base for each in stored if each and each.basis]
    return bases[-1] if bases else None
