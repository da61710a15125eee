"""`--json`: the same facts as the terminal views, for programs."""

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
from mlx_report.analysis.stored import read_evaluation, read_evaluations, read_verdict
from mlx_report.analysis.verdict import BaselineResult, Evaluation, Verdict
from mlx_report.runs.best import Best
from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import to_json_config
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.metrics import DRIFT


def summarize_run(run: StoredRun) -> dict[str, Any]:
    """What can be said of a finished run without reading its journal."""
    summary = dataclasses.asdict(run.summary)
    del summary["best_step"], summary["best_val_loss"]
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
        "best": _best(run.best),
    }


def list_entry(run: StoredRun, settings: list[str]) -> dict[str, Any]:
    chosen = {key: get_setting(run, key) for key in settings}
    return summarize_run(run) | {"bytes": get_disk_usage(run.path), "settings": chosen}


def _best(best: Best | None) -> dict[str, Any] | None:
    if best is None:
        return None
    return dataclasses.asdict(best) | {"path": best.path and best.path.absolute()}


def _metrics(run: StoredRun) -> dict[str, Any]:
    return {"metrics": {key: each._asdict() for key, each in summarize_metrics(run).items()}}


def verdict_to_json(found: Verdict | None) -> dict[str, Any] | None:
    """`start`, `best` and `interval` are against the base."""
    if found is None:
        return None
    base = found.base
    return {
        "outcome": found.outcome,
        "conclusion": found.conclusion.value,
        "against": found.against.name,
        "controls": list(map(_control, found.controls)),
        "left_out": found.setup.left_out if found.setup else {},
        "examples": base.examples,
        "start": base.value,
        "best": base.tuned,
        "interval": list(base.interval),
        "leaked": found.leaked,
        "step": found.step,
        "picked_from": found.picked_from,
        "lowered_both": found.has_lowered_both_answers,
        "too_few": base.has_too_few_examples,
    }


def _control(control: BaselineResult) -> dict[str, Any]:
    fields = {
        name: getattr(control, name) for name in ("name", "value", "tuned", "outcome", "examples")
    }
    return fields | {"metric": control.metric.heading, "interval": list(control.interval)}


def _evaluation(evaluated: Evaluation) -> dict[str, Any]:
    verdicts = {
        "loss": verdict_to_json(evaluated.loss_verdict),
        "task": verdict_to_json(evaluated.task_verdict),
    }
    return {"step": evaluated.step, "drift": evaluated.metric_means().get(DRIFT)} | verdicts


def _finding(found: Finding) -> dict[str, Any]:
    fields = {name: getattr(found, name) for name in ("kind", "step", "message", "alarm")}
    actions = [list(action.arguments) for action in found.advice.actions]
    return fields | {"advice": str(found.advice), "actions": actions}


def _one_result(evaluated: Evaluation) -> dict[str, Any]:
    scored = evaluated.losses or evaluated.task
    about = {"data": scored and scored.file, "scorer": evaluated.task and evaluated.task.scorer}
    return _evaluation(evaluated) | about


def run_to_json(run: StoredRun) -> dict[str, Any]:
    evaluated = read_evaluation(run)
    save = find_nearest_save(run, run.best.step) if run.best and not run.best.path else None
    return (
        summarize_run(run)
        | _metrics(run)
        | {
            "verdict": verdict_to_json(read_verdict(run)),
            "evaluation": evaluated and _evaluation(evaluated),
            "evaluations": [_one_result(each) for each in read_evaluations(run)],
            "nearest_save": save._asdict() if save else None,
            "findings": [_finding(each) for each in diagnose_run(run)],
            "ranks": [figures._asdict() for figures in compute_rank_stats(run)],
            "keys": run.keys() + run.media_keys(),
            "config": run.config,
            "environment": run.environment,
        }
    )


def comparison_to_json(comparison: Comparison) -> dict[str, Any]:
    contest, margin = comparison.ranking, comparison.ranking.margin
    return {
        "outcome": contest.outcome,
        "interval": margin and list(margin.interval),
        "examples": margin and margin.examples,
        "rival": margin and margin.runner_up.id,
        "examples_to_settle": margin.examples_to_settle
        if margin and contest.outcome == "tie"
        else None,
        "seed_groups": [[run.id for run in group] for group in contest.repeated_runs],
        "settings": [
            {"runs": [run.id for run in each.runs], "mean": each.mean, "values": each.values}
            for each in contest.seed_groups
        ],
        "winner": comparison.winner and summarize_run(comparison.winner),
        "runs": [summarize_run(run) | _metrics(run) for run in comparison.ranked],
        "differences": comparison.differences,
        "warnings": [str(each) for each in comparison.warnings],
    }


def dumps(value: Any) -> str:
    """Strict JSON, with NaN and infinities spelled as in the journal."""
    return json.dumps(to_json_config({"value": value})["value"], indent=2)
