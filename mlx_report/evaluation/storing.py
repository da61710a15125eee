"""Storing an evaluation's results with the run that trained the weights."""

import math
import time
from pathlib import Path
from typing import Any

from mlx_report.analysis.retention import Retention
from mlx_report.analysis.stored_results import read_evaluations
from mlx_report.evaluation.evaluator import ModelResult
from mlx_report.evaluation.training_review import TrainingReview
from mlx_report.runs.events import Entry, Report
from mlx_report.runs.journal import add_to_ended_run
from mlx_report.runs.results import Losses, encode_results
from mlx_report.runs.run import StoredRun
from mlx_report.runs.suspects import SuspectRow, SuspectRows, write_suspects
from mlx_report.utils.config import hash_json
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.metrics import DRIFT, NLL, SCORE, ResultKind


def store_result(result: ModelResult) -> StoredRun | None:
    """Append a result to its run's journal, and return the run.

    Returns None if the weights have no run, have a non-finite loss, were evaluated on another base
    model than they were trained on, or if the run cannot be written.
    """
    run = result.adapter.run if result.adapter else None
    evaluation = result.evaluation
    means = evaluation.metric_means()
    if run is None or evaluation.step is None or not math.isfinite(means[NLL]):
        return None
    if not result.is_as_trained:
        warn(f"the result was not saved to {run.path}, because it uses a different base model")
        return None

    entries: list[Entry] = []
    files: list[tuple[Path, bytes]] = []
    for metric in (NLL, SCORE, DRIFT):
        results: Any = evaluation.get_results(metric.kind)
        if results is None:
            continue
        source = _hash_setup(result, metric.kind)
        if _read_first_base_fingerprint(run, metric.kind) not in (None, results.basis.base):
            source = hash_json([source, results.basis.base])  # The base has other stop tokens.
        ids = sorted(evaluation.measure(metric).parts)
        entry, entry_files = encode_results(
            run.path,
            evaluation.step,
            metric.kind,
            results,
            source=source,
            basis=hash_json([source, ids]),
            examples=len(ids),
        )
        entries.append(entry)
        files += entry_files

    values = {metric.key: value for metric, value in means.items()}
    retention_results: dict[ResultKind, Losses | None] = {
        "task:general": evaluation.general,
        "task:regression": evaluation.regression,
    }
    for kind, results in retention_results.items():
        retention = Retention.from_results(results)
        if results is not None and retention is not None:
            entry, entry_files = encode_results(run.path, evaluation.step, kind, results)
            entries.append(entry)
            files += entry_files
            values[f"eval/{kind.removeprefix('task:')}"] = retention.result.tuned

    entries.append(Report(evaluation.step, time.time(), values))
    try:
        add_to_ended_run(run.path, entries, files)
    except (OSError, UsageError) as error:
        warn(f"cannot save the result to {run.path} ({describe_error(error)})")
        return None
    return run


def store_review(review: TrainingReview, run: StoredRun, step: int | None) -> None:
    """Keep a review's suspect rows for the run's page. Warn if the run cannot be written."""
    rows = [
        SuspectRow(line=row.line, prompt=row.prompt, expected=row.expected, answer=row.answer)
        for row in review.suspects
    ]
    suspects = SuspectRows(
        step=step, file=review.file, unit=review.unit, examples=review.examples, rows=rows
    )
    try:
        write_suspects(run.path, suspects)
    except (OSError, UnicodeError) as error:
        warn(f"cannot save the suspect rows to {run.path} ({describe_error(error)})")


def _hash_setup(result: ModelResult, kind: ResultKind) -> str:
    """Hash the data and the scoring settings. The number of rows taken does not change it."""
    dataset = result.task.dataset
    scoring = result.task.scoring
    scores = result.evaluation.task
    drift = result.evaluation.drift
    if kind == "drift" and drift:
        return hash_json([item.prompt for item in drift.prompts])
    if kind == "task" and scores:
        scorer = [scores.scorer, scores.scorer_version]
        return hash_json([dataset.checksum, *scorer, scoring.max_tokens, scoring.template_options])
    return hash_json([dataset.checksum, dataset.is_masked, dataset.max_length])


def _read_first_base_fingerprint(run: StoredRun, kind: ResultKind) -> str | None:
    """Return the fingerprint of the base model in the run's earliest results of this kind."""
    stored: list[Any] = [evaluation.get_results(kind) for evaluation in read_evaluations(run)]
    bases = [results.basis.base for results in stored if results and results.basis]
    return bases[-1] if bases else None
