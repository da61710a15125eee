"""The `--json` output for runs, verdicts and comparisons: the terminal's facts, for programs."""

import dataclasses
import json
from typing import Any

from mlx_report.analysis.findings.advice import find_nearest_save
from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import compute_rank_stats
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.monitored_metrics import summarize_metrics
from mlx_report.analysis.run_filters import get_setting
from mlx_report.analysis.stored_results import (
    read_evaluation,
    read_evaluations,
    read_training_verdict,
    read_verdict,
)
from mlx_report.analysis.verdict import BaselineResult, Evaluation, Verdict
from mlx_report.runs.best import Best
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.config import to_json_config
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.metrics import DRIFT


def dumps(value: Any) -> str:
    """Serialize a value as strict JSON, with NaN and infinities spelled as in the journal."""
    return json.dumps(to_json_config({"value": value})["value"], indent=2)


def run_entry_to_json(run: StoredRun, settings: list[str]) -> dict[str, Any]:
    """Return a run's entry in `runs --json`: its summary, disk usage and the listed settings."""
    values = {key: get_setting(run, key) for key in settings}
    return {**_summary_to_json(run), "bytes": get_disk_usage(run.path), "settings": values}


def run_to_json(run: StoredRun) -> dict[str, Any]:
    """Return the output of `show --json`: a run's summary, metrics, verdicts and findings."""
    evaluation = read_evaluation(run)
    nearest_save = None
    if run.best and not run.best.path:
        nearest_save = find_nearest_save(run, run.best.step)
    return {
        **_summary_to_json(run),
        "metrics": _metrics_to_json(run),
        "verdict": verdict_to_json(read_training_verdict(run)),
        "final_verdict": verdict_to_json(read_verdict(run)),
        "evaluation": _evaluation_to_json(evaluation) if evaluation else None,
        "evaluations": [
            _evaluation_to_json(stored) | _evaluation_source_to_json(stored)
            for stored in read_evaluations(run)
        ],
        "nearest_save": nearest_save._asdict() if nearest_save else None,
        "findings": [finding_to_json(finding) for finding in diagnose_run(run)],
        "ranks": [stats._asdict() for stats in compute_rank_stats(run)],
        "keys": run.keys() + run.media_keys(),
        "config": run.config,
        "environment": run.environment,
    }


def comparison_to_json(comparison: Comparison) -> dict[str, Any]:
    """Return the output of `compare --json`: the outcome, the ranked runs and their differences."""
    ranking = comparison.ranking
    margin = ranking.margin
    is_tie = ranking.outcome == "tie"
    return {
        "outcome": ranking.outcome,
        "interval": list(margin.interval) if margin else None,
        "examples": margin.examples if margin else None,
        "rival": margin.runner_up.id if margin else None,
        "compared_at_step": margin.step if margin else None,
        "examples_to_settle": margin.examples_to_settle if margin and is_tie else None,
        "seed_groups": [[run.id for run in group] for group in ranking.repeated_runs],
        "settings": [
            {"runs": [run.id for run in group.runs], "mean": group.mean, "values": group.values}
            for group in ranking.seed_groups
        ],
        "winner": _summary_to_json(comparison.winner) if comparison.winner else None,
        "runs": [
            {**_summary_to_json(run), "metrics": _metrics_to_json(run)} for run in comparison.ranked
        ],
        "differences": comparison.differences,
        "warnings": [str(warning) for warning in comparison.warnings],
    }


def verdict_to_json(verdict: Verdict | None) -> dict[str, Any] | None:
    """Convert a verdict to a dict. Its `start`, `best` and `interval` compare with the base."""
    if verdict is None:
        return None
    base = verdict.base
    return {
        "outcome": verdict.outcome,
        "conclusion": verdict.conclusion.value,
        "against": verdict.against.name,
        "controls": [_baseline_to_json(baseline) for baseline in verdict.controls],
        "missing_content": verdict.missing_content and _baseline_to_json(verdict.missing_content),
        "left_out": verdict.setup.left_out if verdict.setup else {},
        "examples": base.examples,
        "start": base.value,
        "best": base.tuned,
        "interval": list(base.interval),
        "leaked": verdict.leaked,
        "unscored": verdict.unscored,
        "step": verdict.step,
        "picked_from": verdict.picked_from,
        "lowered_both": verdict.has_lowered_both_answers,
        "too_few": base.has_too_few_examples,
    }


def advice_to_json(advice: Advice) -> dict[str, Any]:
    """Return advice as text, and each of its commands as a list of arguments."""
    return {"advice": str(advice), "actions": [list(action.arguments) for action in advice.actions]}


def _summary_to_json(run: StoredRun) -> dict[str, Any]:
    """Return the fields that a finished run provides without a read of its whole journal."""
    summary = dataclasses.asdict(run.summary)
    del summary["best_step"]
    del summary["best_val_loss"]
    return {
        "id": run.id,
        "name": run.name,
        "project": run.project,
        "tags": run.tags,
        "note": run.note,
        "path": run.path.absolute(),
        "status": run.status,
        "reason": run.reason,
        "started": run.started,
        **summary,
        "objective": run.objective,
        "best": _best_to_json(run.best),
    }


def _best_to_json(best: Best | None) -> dict[str, Any] | None:
    if best is None:
        return None
    return dataclasses.asdict(best) | {"path": best.path.absolute() if best.path else None}


def _metrics_to_json(run: StoredRun) -> dict[str, Any]:
    return {key: summary._asdict() for key, summary in summarize_metrics(run).items()}


def _baseline_to_json(baseline: BaselineResult) -> dict[str, Any]:
    return {
        "name": baseline.name,
        "value": baseline.value,
        "tuned": baseline.tuned,
        "outcome": baseline.outcome,
        "examples": baseline.examples,
        "metric": baseline.metric.heading,
        "interval": list(baseline.interval),
    }


def _evaluation_to_json(evaluation: Evaluation) -> dict[str, Any]:
    return {
        "step": evaluation.step,
        "drift": evaluation.metric_means().get(DRIFT),
        "loss": verdict_to_json(evaluation.loss_verdict),
        "task": verdict_to_json(evaluation.task_verdict),
    }


def _evaluation_source_to_json(evaluation: Evaluation) -> dict[str, Any]:
    """Return the data file and the scorer that an evaluation used."""
    results = evaluation.losses or evaluation.task
    return {
        "data": results.file if results else None,
        "scorer": evaluation.task.scorer if evaluation.task else None,
    }


def finding_to_json(finding: Finding) -> dict[str, Any]:
    """Return a finding with its advice."""
    return {
        "kind": finding.kind,
        "step": finding.step,
        "message": finding.message,
        "alarm": finding.alarm,
        **advice_to_json(finding.advice),
    }
