"""The output of `eval`: the verdict, a table of scores, and the worst answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from mlx_report.analysis.answers import (
    ConfusionMatrix,
    compute_field_accuracies,
    find_wrong_answers,
    sort_worst_first,
)
from mlx_report.analysis.stored_results import overlaps_validation_set
from mlx_report.analysis.verdict import Verdict
from mlx_report.evaluation.evaluator import ModelResult, rank_results
from mlx_report.runs.results import TaskScores
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_count, format_number, shorten_to_line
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
from mlx_report.views.as_json import verdict_to_json
from mlx_report.views.terminal import (
    escape_text,
    make_console,
    make_table,
    print_action,
    print_statement,
)
from mlx_report.views.wording import Statement

_MAX_WRONG_ANSWERS = 4
_MAX_CELL_LENGTH = 70
_VERDICT_KEYS = ("outcome", "conclusion", "against", "controls", "interval", "leaked")


def show_evaluation(results: Sequence[ModelResult], ship_flags: list[str]) -> None:
    """Print the best model's verdict, all models' scores, and the best model's worst answers.

    Args:
        ship_flags: Flags that make the suggested `ship` command use the same base model and rows.
    """
    console = make_console()
    ranking = rank_results(results)
    leader = ranking.order[0]
    task = leader.evaluation.task
    is_comparable = ranking.outcome != "not_comparable"
    verdict = leader.evaluation.verdict if is_comparable else None
    if verdict:
        label = "Verdict:"
        if len(ranking.order) > 1:
            leads = "leads" if ranking.outcome == "win" else "leads, though not clearly"
            label = f"Verdict on {leader.name}, which {leads}:"
        _print_verdict(console, label, verdict, task)
    console.print(escape_text(_format_table_title(ranking.order)))
    _print_scores(console, ranking.order, verdict)
    _print_base_names(console, results)
    if not is_comparable:
        console.print(
            "These losses compare only under one base. The task's score compares across them."
        )
        return
    if leader.evaluation.drift:
        print_statement(console, verdicts.describe_drift("Drift:", leader.evaluation.drift))
    if task is not None:
        print_wrong_answers(console, task)
    elif verdict and verdict.rests_on_loss:
        console.print("That rests on loss alone.")
    if verdict and _should_suggest_export(leader, verdict):
        command = ["mlx_report", "ship", leader.path, "-o", "shipped", *ship_flags]
        print_action(console, Action.from_arguments("Next", *command))


def _print_verdict(console: Console, label: str, verdict: Verdict, task: TaskScores | None) -> None:
    statement = Statement(
        label=label,
        text=verdicts.describe_verdict(verdict),
        tone=verdicts.get_tone(verdict),
        details=tuple(verdicts.list_remarks(verdict, task)),
    )
    print_statement(console, statement)
    console.print()


def _print_base_names(console: Console, results: Sequence[ModelResult]) -> None:
    """Print which model each base is, if there are several."""
    bases = [result for result in results if not result.adapter]
    if len(bases) > 1:
        for base in bases:
            console.print(escape_text(f"{base.name} is {base.base}.", "dim"))


def _should_suggest_export(result: ModelResult, verdict: Verdict) -> bool:
    if result.adapter is None or result.adapter.is_whole_model:
        return False
    return verdict.is_worth_shipping and verdict.training_mode != "pictures"


def _format_table_title(ranked: list[ModelResult]) -> str:
    """Say which rows and which scorer the models were evaluated with."""
    dataset = ranked[0].task.dataset
    source = dataset.source
    title = f"On {len(dataset.samples):,} of the {len(source.rows):,} rows of {source.name}"
    if any(map(_was_evaluated_on_validation_set, ranked)):
        title += ", which also chose the best weights"
    task = ranked[0].evaluation.task
    if task:
        title += f", scored by {task.scorer}"
    return f"{title}:"


def _was_evaluated_on_validation_set(result: ModelResult) -> bool:
    if result.adapter is None or result.adapter.run is None:
        return False
    return overlaps_validation_set(result.adapter.run, result.evaluation)


def _print_scores(console: Console, ranked: list[ModelResult], verdict: Verdict | None) -> None:
    """Print a row for each model, then one for each baseline in the leader's verdict."""
    leader = ranked[0]
    metrics = verdicts.select_table_metrics(leader.evaluation)
    if DRIFT in leader.evaluation.metric_means():
        metrics.append(DRIFT)
    rows = []
    for result in ranked:
        means = result.evaluation.metric_means()
        cells = [format_number(means.get(metric)) for metric in metrics]
        rows.append([result.name, *cells, _format_verdict_cell(result, verdict)])
    if verdict:
        rows += verdicts.format_baseline_rows(leader.evaluation, verdict, metrics)
    outcome_header = f"{leader.name} is" if verdict else ""
    headers = ["", *(metric.heading for metric in metrics), outcome_header]
    console.print(make_table(headers, rows, numeric=range(1, len(metrics) + 1)))


def _format_verdict_cell(result: ModelResult, leader_verdict: Verdict | None) -> str:
    """Describe a model's verdict, unless it is the one that was printed above the table."""
    verdict = result.evaluation.verdict
    if verdict is None or verdict == leader_verdict:
        return ""
    description = verdicts.describe_verdict(verdict)
    if verdict.unscored:
        description += (
            f", without {format_count(verdict.unscored, 'row')} that the scorer failed on"
        )
    if leader_verdict:
        return f"(its own verdict: {description})"
    return f"{description} ({result.base})"


def print_wrong_answers(console: Console, task: TaskScores) -> None:
    """Print a table of the few lowest-scoring answers, if any answer is wrong."""
    wrong = find_wrong_answers(task)
    if not wrong:
        return
    rows = []
    for sample in wrong[:_MAX_WRONG_ANSWERS]:
        output = sample.tuned
        texts = (sample.prompt, sample.expected, output.text)
        cells = [shorten_to_line(text, _MAX_CELL_LENGTH) for text in texts]
        reason = shorten_to_line(output.why, _MAX_CELL_LENGTH) or format_number(output.score)
        rows.append([sample.line, *cells, reason])
    if all(sample.tuned.score in (0, 1) for sample in task.questions):
        total = sum(not sample.leaked for sample in task.questions)
        title = f"{len(wrong):,} of {format_count(total, 'answer')} are wrong"
    else:
        title = "The lowest scores"
    console.print()
    console.print(escape_text(f"{title}; --json has all:", "bold"))
    headers = [task.unit, "prompt", "expected", "answer", ""]
    console.print(make_table(headers, rows, numeric=range(1)))


def as_json(results: Sequence[ModelResult]) -> dict[str, Any]:
    """Return the output of `eval --json`, apart from its `served` key."""
    dataset = results[0].task.dataset
    task = results[0].evaluation.task
    return {
        "data": dataset.source.name,
        "examples": len(dataset.samples),
        "scorer": task.scorer if task else None,
        "results": [_result_to_json(result) for result in results],
    }


def _result_to_json(result: ModelResult) -> dict[str, Any]:
    evaluation = result.evaluation
    is_base = result.adapter is None
    means = evaluation.metric_means()
    task = evaluation.task
    confusion = ConfusionMatrix.from_task(task)
    verdict = verdict_to_json(None if is_base else evaluation.verdict) or {}
    answers = answers_to_json(task)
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
        "answers": answers,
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
