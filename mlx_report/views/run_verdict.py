"""The one verdict that is shown for a run, and the command to run next."""

from mlx_report.analysis import per_example
from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.analysis.stored_results import (
    has_prompts,
    read_best_evidence,
    read_evaluations,
    read_measurement,
    read_retention,
    read_verdict,
)
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.runs.events import NO_VERDICT
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights, find_weights_at_step
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import PREFERRED, VAL_NLL
from mlx_report.views.retention import describe_retention, should_suggest_ship
from mlx_report.views.verdicts import build_report, describe_drift, format_result
from mlx_report.views.wording import Statement


def describe_run(
    run: StoredRun, *, folder: str | None = None, with_private: bool = True
) -> list[Statement]:
    """Describe a run's verdict, from the best evidence, and then its other results.

    Args:
        folder: The path that names the run in a suggested command. By default, the shortest.
        with_private: Whether to include commands and prompts.
    """
    evidence = read_best_evidence(run)
    verdict = evidence.verdict if evidence else read_verdict(run)
    statements = []
    if verdict is None:
        explanation = _explain_missing_verdict(run, with_private=with_private)
        statements += [explanation] if explanation else []
    else:
        task = evidence.task if evidence else None
        rows = _name_rows(evidence) + format_weights_suffix(run, verdict)
        report = build_report(verdict, task, rows=rows, with_private=with_private)
        if evidence is not None and with_private:
            action = _suggest_next_command(run, evidence, folder or get_run_argument(run))
            report = report._replace(action=action)
        statements.append(report)
        retention = read_retention(run, verdict.step)
        statements += describe_retention(retention, run.training_config, with_private=with_private)
    for evaluation in read_evaluations(run):
        statements += _describe_other_result(run, evaluation, evidence, with_private=with_private)
    return statements


def format_weights_suffix(run: StoredRun, verdict: Verdict) -> str:
    """Return a suffix that names a verdict's step, or "" for the saved best weights."""
    best_weights = find_best_weights(run)
    if verdict.step is None or (best_weights and best_weights.step == verdict.step):
        return ""
    if find_weights_at_step(run, verdict.step):
        return f" (the weights of step {verdict.step:,})"
    return f" (at step {verdict.step:,}, whose weights were not kept)"


def _name_rows(evaluation: Evaluation | None) -> str:
    results = (evaluation.task or evaluation.losses) if evaluation else None
    return results.file if results else "the validation set"


def _describe_other_result(
    run: StoredRun, evaluation: Evaluation, evidence: Evaluation | None, *, with_private: bool
) -> list[Statement]:
    """Describe, without a verdict, a result of `eval` that the run's verdict does not rest on."""
    if evaluation.drift is not None:
        is_best = run.best is not None and run.best.step == evaluation.step
        label = "Drift:" if is_best else f"Drift at step {evaluation.step:,}:"
        return [describe_drift(label, evaluation.drift, with_private=with_private)]
    task = evaluation.task
    verdict = evaluation.task_verdict
    if task is None or verdict is None or (evidence is not None and evidence.task == task):
        return []
    rows = f"{task.file}, scored by {task.scorer}{format_weights_suffix(run, verdict)}"
    return [Statement("Also:", f"{format_result(verdict, task, rows)}.")]


def _explain_missing_verdict(run: StoredRun, *, with_private: bool) -> Statement | None:
    """State why a run has no verdict, if the reason is known."""
    initial_losses = read_measurement(run, VAL_NLL, 0)
    if initial_losses.leaked and len(initial_losses) == 0:
        rows = format_count(initial_losses.leaked, "validation row")
        return Statement("No verdict:", f"all {rows} leaked from the training set.", tone="bad")
    for note in run.journals.history().notes:
        if note.kind == NO_VERDICT:
            reason = note.message if with_private else "it cannot be measured"
            return Statement("No verdict:", f"{reason}.")
    if run.objective and len(per_example.list_steps(run, run.objective.key)) > 1:
        reason = f"the first and the best report of {run.objective.key} have no example in common."
        return Statement("No verdict:", reason)
    return None


def _suggest_next_command(run: StoredRun, evidence: Evaluation, folder: str) -> Action | None:
    """Suggest `eval` after a training that may have worked, and `ship` after a good `eval`."""
    verdict = evidence.verdict
    if verdict is None or not find_best_weights(run):
        return None
    scorer = run.training_config.custom_scorer
    flags = ["--scorer", scorer] if scorer else []
    # `eval` judges preference pairs by their losses, and generates no answers for them.
    results = evidence.losses if verdict.base.metric is PREFERRED else evidence.task
    is_from_eval = results is not None and results.basis is not None
    if is_from_eval:
        if should_suggest_ship(verdict, read_retention(run, verdict.step)):
            return Action.from_arguments(
                "Next", "mlx_report", "ship", folder, "-o", "shipped", *flags
            )
        return None
    is_undecided = evidence.task is None or verdict.against.is_inconclusive
    if (
        has_prompts(run)
        and verdict.base.outcome != "worse"
        and (verdict.is_worth_shipping or is_undecided)
    ):
        return Action.from_arguments("Next", "mlx_report", "eval", folder, *flags)
    return None
