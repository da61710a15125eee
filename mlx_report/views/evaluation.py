"""`eval`: the verdict, one small table, and the answers that are wrong."""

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
from mlx_report.analysis.stored import is_validation_set
from mlx_report.analysis.verdict import Evaluation, Verdict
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
from mlx_report.views.terminal import console, print_action, print_statement, table, text
from mlx_report.views.wording import Statement

_WRONG_ANSWERS, _LONGEST_CELL = 4, 70


def show_evaluation(results: Sequence[ModelResult], ship_flags: list[str]) -> None:
    """`ship_flags` make `ship` use the same base and rows."""
    out, ranking = console(), rank_results(results)
    tuned = ranking.order
    leader, task = tuned[0], tuned[0].evaluation.task
    bases = [each for each in results if not each.adapter]
    found, is_ranked = leader.evaluation.verdict, ranking.outcome != "not_comparable"
    if found and is_ranked:
        leads = "leads" if ranking.outcome == "win" else "leads, though not clearly"
        label = f"Verdict on {leader.name}, which {leads}:" if tuned[1:] else "Verdict:"
        words, tone = verdicts.describe_verdict(found), verdicts.tone_of(found)
        print_statement(out, Statement(label, words, tone, tuple(verdicts.remarks(found, task))))
        out.print()
    _print_table(out, tuned, found if is_ranked else None)
    for base in bases if bases[1:] else ():
        out.print(text(f"{base.name} is {base.base}.", "dim"))
    if not is_ranked:
        out.print(
            "These losses compare only under one base. The task's score compares across them."
        )
        return
    if leader.evaluation.drift:
        print_statement(
            out, verdicts.of_evaluation(Evaluation(None, None, None, leader.evaluation.drift))[0]
        )
    if task is not None:
        print_wrong_answers(out, task)
    elif found and found.rests_on_loss:
        out.print("That rests on loss alone.")
    adapter = leader.adapter
    if (
        found
        and found.is_worth_shipping
        and adapter
        and not adapter.is_whole_model
        and found.training_mode != "pictures"
    ):
        command = ["mlx_report", "ship", leader.path, "-o", "shipped", *ship_flags]
        print_action(out, Action.from_arguments("Next", *command))


def _print_table(out: Console, tuned: list[ModelResult], found: Verdict | None) -> None:
    leader, dataset = tuned[0], tuned[0].task.dataset
    chose = any(
        r.adapter and r.adapter.run and is_validation_set(r.adapter.run, r.evaluation)
        for r in tuned
    )
    source = dataset.source
    rows = f"{len(dataset.samples):,} of the {len(source.rows):,} rows of {source.name}"
    caveat = ", which also chose the best weights" if chose else ""
    task = leader.evaluation.task
    out.print(text(f"On {rows}{caveat}{f', scored by {task.scorer}' if task else ''}:"))
    figures = [each.evaluation.metric_means() for each in tuned]
    metrics = verdicts.table_metrics(leader.evaluation) + [DRIFT] * (DRIFT in figures[0])
    cells = [
        [each.name, *(format_number(own.get(metric)) for metric in metrics), _outcome(each, found)]
        for each, own in zip(tuned, figures, strict=True)
    ]
    cells += verdicts.control_rows(leader.evaluation, found, metrics) if found else []
    headers = ["", *(metric.heading for metric in metrics), f"{leader.name} is" if found else ""]
    out.print(table(headers, cells, numeric=range(1, len(metrics) + 1)))


def _outcome(result: ModelResult, leaders: Verdict | None) -> str:
    found = result.evaluation.verdict
    if found is None or found == leaders:
        return ""
    words = verdicts.describe_verdict(found)
    return f"(its own verdict: {words})" if leaders else f"{words} ({result.base})"


def print_wrong_answers(out: Console, task: TaskScores) -> None:
    wrong = find_wrong_answers(task)
    if not wrong:
        return
    rows = (
        [
            each.line,
            *(
                shorten_to_line(words, _LONGEST_CELL)
                for words in (each.prompt, each.expected, each.tuned.text)
            ),
            shorten_to_line(each.tuned.why, _LONGEST_CELL) or format_number(each.tuned.score),
        ]
        for each in wrong[:_WRONG_ANSWERS]
    )
    title = f"{len(wrong):,} of {format_count(len(task.questions), 'answer')} are wrong"
    if any(each.tuned.score not in (0, 1) for each in task.questions):
        title = "The lowest scores"
    out.print()
    out.print(text(f"{title}; --json has all:", "bold"))
    out.print(table([task.unit, "prompt", "expected", "answer", ""], rows, range(1)))


def as_json(results: Sequence[ModelResult]) -> dict[str, Any]:
    dataset, task = results[0].task.dataset, results[0].evaluation.task
    return {
        "data": dataset.source.name,
        "examples": len(dataset.samples),
        "scorer": task and task.scorer,
        "results": list(map(_one_result, results)),
    }


def _one_result(result: ModelResult) -> dict[str, Any]:
    evaluation, is_base = result.evaluation, result.adapter is None
    figures, task, confusion = (
        evaluation.metric_means(),
        evaluation.task,
        ConfusionMatrix.from_task(evaluation.task),
    )
    found = verdict_to_json(None if is_base else evaluation.verdict) or {}
    by_loss = verdict_to_json(None if is_base else evaluation.loss_verdict)
    answers = answers_as_json(task)
    return {
        "name": result.name,
        "path": result.path,
        "step": evaluation.step,
        "base": None if is_base else result.base,
        "answer_loss": figures.get(ANSWER_LOSS),
        "nll": figures[NLL],
        "accuracy": figures[TOKEN_ACCURACY],
        "bits_per_byte": figures.get(BITS_PER_BYTE),
        "score": figures.get(SCORE),
        "preferred": figures.get(PREFERRED),
        "unfinished": task and sum(not each["stopped"] for each in answers),
        "unscored": task and task.unscored,
        "drift": figures.get(DRIFT),
        **{
            name: found.get(name)
            for name in ("outcome", "conclusion", "against", "controls", "interval", "leaked")
        },
        "by_loss": by_loss,
        "nll_interval": None if is_base else evaluation.nll_interval,
        "labels": confusion and dataclasses.asdict(confusion),
        "fields": [each._asdict() for each in compute_field_accuracies(task)] or None,
        "answers": answers,
    }


def answers_as_json(task: TaskScores | None) -> list[dict[str, Any]]:
    return [
        {"line": each.line, "prompt": each.prompt, "expected": each.expected}
        | {"answer": each.tuned.text, "stopped": each.tuned.stopped, "score": each.tuned.score}
        | {"extracted": each.tuned.extracted, "why": each.tuned.why}
        for each in (sort_worst_first(task) if task else ())
    ]
