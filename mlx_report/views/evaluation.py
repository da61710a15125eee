"""The output of `eval`: the ranking, the best model's report, and its weakest answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from mlx_report.analysis.answers import (
    ConfusionMatrix,
    compute_field_accuracies,
    sort_worst_first,
)
from mlx_report.analysis.changes import Changes
from mlx_report.analysis.findings.commands import get_run_argument, shorten_path
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.rules import diagnose_evaluation
from mlx_report.analysis.groups import GroupScore, score_groups
from mlx_report.analysis.ranking import Ranking
from mlx_report.analysis.stored_results import find_evaluated_checkpoints, overlaps_validation_set
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.evaluation.evaluator import ModelResult, rank_results
from mlx_report.runs.results import TaskScores
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import (
    ANSWER_LOSS,
    BITS_PER_BYTE,
    DRIFT,
    NLL,
    PREFERRED,
    SCORE,
    TOKEN_ACCURACY,
)
from mlx_report.views import verdicts
from mlx_report.views.answer_tables import print_changes, print_groups, print_wrong_answers
from mlx_report.views.as_json import finding_to_json, verdict_to_json
from mlx_report.views.retention import describe_retention, retention_to_json, should_suggest_ship
from mlx_report.views.terminal import (
    escape_text,
    make_console,
    make_table,
    print_action,
    print_finding,
    print_side_results,
    print_statement,
)

_VERDICT_KEYS = (
    "outcome",
    "conclusion",
    "against",
    "controls",
    "missing_content",
    "interval",
    "leaked",
)


def show_evaluation(results: Sequence[ModelResult], ship_flags: list[str]) -> None:
    """Print the ranking of several models, the best one's report, and what changed between them.

    Args:
        ship_flags: Flags that make the suggested `ship` command use the same base model and rows.
    """
    console = make_console()
    ranking = rank_results(results)
    leader = ranking.order[0]
    if len(ranking.order) > 1:
        _print_ranking(console, ranking)
        _print_base_names(console, results)
        console.print()
    verdict = leader.evaluation.verdict
    if ranking.outcome == "not_comparable" or verdict is None:
        return
    task = leader.evaluation.task
    report = verdicts.build_report(verdict, task, rows=_name_rows(leader))
    print_statement(console, report, leader.name)
    if leader.evaluation.drift:
        print_statement(console, verdicts.describe_drift("Drift:", leader.evaluation.drift))
    for finding in _diagnose(leader):
        print_finding(console, finding.message, finding.advice, alarm=finding.alarm)
    print_side_results(
        console, describe_retention(leader.evaluation, leader.task.dataset.training_config)
    )
    if task is not None:
        print_groups(console, task)
    if not _print_changes(console, results, leader) and task is not None:
        print_wrong_answers(console, task)
    if _should_suggest_export(leader, verdict):
        command = ["mlx_report", "ship", _get_path_argument(leader), "-o", "shipped", *ship_flags]
        if leader.adapter and leader.adapter.is_peft:  # mlx-lm cannot load the adapter alone.
            command.append("--fuse")
        console.print()
        print_action(console, Action.from_arguments("Next", *command))


def _diagnose(result: ModelResult) -> list[Finding]:
    return diagnose_evaluation(result.evaluation, result.adapter.run if result.adapter else None)


def _get_path_argument(result: ModelResult) -> str:
    """Return the shortest path that makes a command take these very weights."""
    assert result.adapter is not None
    run = result.adapter.run
    if (
        run is not None
        and result.adapter.kind == "best"
        and not find_evaluated_checkpoints(result.adapter)
    ):
        return get_run_argument(run)
    return shorten_path(result.adapter.preferred_path)


def _print_changes(console: Console, results: Sequence[ModelResult], leader: ModelResult) -> bool:
    """Print what changed from the first model to the leader, or else to the last one."""
    first, *others = (result for result in results if result.adapter)
    if not others:
        return False
    later = others[-1] if leader is first else leader
    task = later.evaluation.task
    changes = Changes.between(first.evaluation.task, task)
    if changes is None or task is None:
        return False
    print_changes(console, changes, task, before=first.name, after=later.name)
    return True


def _print_base_names(console: Console, results: Sequence[ModelResult]) -> None:
    """Print which model each base is, if there are several."""
    bases = [result for result in results if not result.adapter]
    if len(bases) > 1:
        for base in bases:
            console.print(escape_text(f"{base.name} is {base.base}.", "dim"))


def _should_suggest_export(result: ModelResult, verdict: Verdict) -> bool:
    if result.adapter is None or result.adapter.is_whole_model:
        return False
    return should_suggest_ship(verdict, result.evaluation)


def _name_rows(result: ModelResult) -> str:
    """Name the rows that a model was evaluated on."""
    dataset = result.task.dataset
    name = dataset.source.name
    if len(dataset.samples) + dataset.left_out < len(dataset.source.rows):
        name += f" ({len(dataset.samples):,} of its {len(dataset.source.rows):,} rows)"
    run = result.adapter.run if result.adapter else None
    if run is not None and overlaps_validation_set(run, result.evaluation):
        name += ", which also chose the best weights"
    return name


def _print_ranking(console: Console, ranking: Ranking[ModelResult]) -> None:
    """Print a row for each model, the best first, and whether its lead is real."""
    leader = ranking.order[0]
    means = leader.evaluation.metric_means()
    metrics = [SCORE, PREFERRED, ANSWER_LOSS if ANSWER_LOSS in means else NLL, DRIFT]
    formats = {
        metric: verdicts.ScoreFormat.for_metric(metric, leader.evaluation.task)
        for metric in metrics
        if metric in means
    }
    rows = []
    for result in ranking.order:
        means = result.evaluation.metric_means()
        cells = [formats[metric].format_value(means.get(metric)) for metric in formats]
        rows.append([result.name, *cells, _format_verdict_cell(result, ranking)])
    headers = ["", *(score_format.heading for score_format in formats.values()), "verdict"]
    console.print(make_table(headers, rows, numeric=range(1, len(formats) + 1)))
    if ranking.outcome == "not_comparable":
        console.print("Losses cannot be compared across base models. Task scores can.")
    elif ranking.outcome == "win":
        console.print(escape_text(f"{leader.name} is the best."))
    else:
        console.print(escape_text(f"{leader.name} is ahead, but its lead may be chance."))


def _format_verdict_cell(result: ModelResult, ranking: Ranking[ModelResult]) -> str:
    verdict = result.evaluation.verdict
    if verdict is None:
        return ""
    description = verdicts.describe_verdict(verdict)
    if verdict.unscored:
        description += (
            f", without {format_count(verdict.unscored, 'row')} that the scorer failed on"
        )
    if ranking.outcome == "not_comparable":
        description += f" ({result.base})"
    return description


def as_json(results: Sequence[ModelResult]) -> dict[str, Any]:
    """Return the output of `eval --json`, apart from its `served` key."""
    dataset = results[0].task.dataset
    task = results[0].evaluation.task
    first = next(result for result in results if result.adapter)
    return {
        "data": dataset.source.name,
        "examples": len(dataset.samples),
        "scorer": task.scorer if task else None,
        "results": [_result_to_json(result, first) for result in results],
    }


def _result_to_json(result: ModelResult, first: ModelResult) -> dict[str, Any]:
    evaluation = result.evaluation
    is_base = result.adapter is None
    means = evaluation.metric_means()
    task = evaluation.task
    confusion = ConfusionMatrix.from_task(task)
    verdict = verdict_to_json(None if is_base else evaluation.verdict) or {}
    answers = answers_to_json(task)
    changes = None if is_base or result is first else Changes.between(first.evaluation.task, task)
    return {
        "name": result.name,
        "path": result.path,
        "step": evaluation.step,
        "base": None if is_base else result.base,
        "answer_loss": means.get(ANSWER_LOSS),
        "nll": means[NLL],
        "accuracy": means[TOKEN_ACCURACY],
        "bits_per_byte": means.get(BITS_PER_BYTE),
        "score": means.get(SCORE),
        "preferred": means.get(PREFERRED),
        "unfinished": sum(not answer["stopped"] for answer in answers) if task else None,
        "unscored": task.unscored if task else None,
        "drift": means.get(DRIFT),
        **{key: verdict.get(key) for key in _VERDICT_KEYS},
        "by_loss": None if is_base else verdict_to_json(evaluation.loss_verdict),
        "nll_interval": None if is_base else evaluation.nll_interval,
        "labels": dataclasses.asdict(confusion) if confusion else None,
        "fields": [field._asdict() for field in compute_field_accuracies(task)] or None,
        "groups": _groups_to_json(task),
        "changes": _changes_to_json(changes) if changes else None,
        **retention_to_json(Evaluation(None, None) if is_base else evaluation),
        "findings": [] if is_base else [finding_to_json(finding) for finding in _diagnose(result)],
        "answers": answers,
    }


def _groups_to_json(task: TaskScores | None) -> list[dict[str, Any]]:
    """Return the scores by column or by label or, for JSON answers without a column, by field."""
    groups = score_groups(task) or [
        GroupScore(
            field.name,
            field.answers,
            field.right,
            round(field.right * field.answers),
            field.is_guessed,
        )
        for field in compute_field_accuracies(task)
    ]
    return [group._asdict() for group in groups]


def _changes_to_json(changes: Changes) -> dict[str, Any]:
    return {
        "fixed": sorted(pair.after.line for pair in changes.fixed),
        "broken": sorted(pair.after.line for pair in changes.broken),
        "interval": list(changes.difference.interval),
        "outcome": changes.difference.outcome,
        "groups": [group._asdict() for group in changes.groups],
    }


def answers_to_json(task: TaskScores | None) -> list[dict[str, Any]]:
    """Return each sample with the model's output and its score, the worst first."""
    if task is None:
        return []
    return [
        {
            "line": sample.line,
            "prompt": sample.prompt,
            "expected": sample.expected,
            "answer": sample.tuned.text,
            "stopped": sample.tuned.stopped,
            "score": sample.tuned.score,
            "extracted": sample.tuned.extracted,
            "why": sample.tuned.why,
        }
        for sample in sort_worst_first(task)
    ]
