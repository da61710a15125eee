"""Diagnosing a run by applying every rule to it. Each rule is a pure function of the stored run."""

import functools
from dataclasses import replace

import numpy as np

from mlx_report.analysis.findings import learning_rules, machine_rules, setup_rules, stability_rules
from mlx_report.analysis.findings.advice import suggest_training_longer
from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.analysis.findings.curves import RunCurves
from mlx_report.analysis.findings.finding import Finding, Rule
from mlx_report.analysis.findings.learning_rates import (
    LearningRateAdvisor,
    find_sibling_runs,
    get_learning_rate,
)
from mlx_report.analysis.findings.memorization import (
    detect_memorization,
    fails_to_generalize,
    report_memorization,
)
from mlx_report.analysis.findings.task_rules import diagnose_answers
from mlx_report.analysis.stored_results import (
    read_best_evidence,
    read_best_validation,
    read_verdict,
)
from mlx_report.analysis.verdict import Evaluation
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Action, Advice

# The most serious come first, so each rule comes after those that outrank it.
RULES: tuple[Rule, ...] = (
    stability_rules.detect_divergence,
    machine_rules.detect_crash,
    stability_rules.detect_relapse,
    stability_rules.detect_nan_validation,
    detect_memorization,
    learning_rules.detect_no_learning,
    learning_rules.detect_overfitting,
    learning_rules.detect_untrained_best,
    learning_rules.detect_endless_samples,
    stability_rules.detect_loss_spike,
    stability_rules.detect_non_finite_loss,
    stability_rules.detect_negative_loss,
    setup_rules.detect_truncation,
    setup_rules.detect_unfinished_warmup,
    machine_rules.detect_swapping,
    machine_rules.detect_memory_growth,
    machine_rules.detect_large_cache,
    machine_rules.detect_slowdown,
    machine_rules.detect_straggler,
    setup_rules.detect_validation_subsets,
    learning_rules.detect_still_improving,
)
# After one of these findings, the model's answers need no other explanation.
_EXPLAIN_BAD_ANSWERS = ("divergence", "memorized", "no_learning", "untrained_best")
# The findings whose advice would mislead, by the problem in the answers that explains them.
_SUPERSEDED_KINDS = {
    "high_learning_rate": ("still_improving", "overfitting", "loss_spike", "endless_samples"),
    "low_learning_rate": ("still_improving",),
    "format_only": ("still_improving", "overfitting"),
    "partly_learned": ("still_improving",),
    "confused_label": ("still_improving",),
    "suspect_labels": ("still_improving",),
}


def diagnose_run(run: StoredRun) -> list[Finding]:
    """Return the findings about a run, with the alarms first."""
    return diagnose_runs([run])[run]


def diagnose_runs(
    runs: list[StoredRun], leader: StoredRun | None = None
) -> dict[StoredRun, list[Finding]]:
    """Return the findings about each run, with the alarms first.

    Advice on the learning rate draws on the other runs or, for a single run, on the runs in the
    folders next to it.

    Args:
        leader: The best of the runs, whose learning rate is suggested before any other.
    """
    apply_rules = functools.cache(_apply_rules)

    def get_factor(run: StoredRun) -> float | None:
        factors = (finding.learning_rate_factor for finding in apply_rules(run))
        return next((factor for factor in factors if factor), None)

    related_runs = runs if len(runs) > 1 else find_sibling_runs(runs[0])
    advisor = LearningRateAdvisor(related_runs, get_factor, leader)
    return {run: _add_learning_rate_advice(run, apply_rules(run), advisor) for run in runs}


def diagnose_evaluation(evaluation: Evaluation, run: StoredRun | None) -> list[Finding]:
    """Return the findings about the answers of one evaluation, and of the run behind it."""
    if run is not None and fails_to_generalize(evaluation):
        memorized = report_memorization(run)
        if memorized is not None:
            return [memorized]
    rate = _get_fine_tuning_rate(run) if run else 0
    findings = list(diagnose_answers(evaluation, evaluation.verdict, learning_rate=rate))
    if run is None:
        return findings
    return _add_learning_rate_advice(run, findings, LearningRateAdvisor([], lambda _: None))


def _diagnose_stored_answers(run: StoredRun, *, is_still_improving: bool) -> list[Finding]:
    evidence = read_best_evidence(run)
    validation = read_best_validation(run)
    findings = diagnose_answers(
        evidence,
        evidence.verdict if evidence else read_verdict(run),
        learning_rate=_get_fine_tuning_rate(run),
        training_fit=validation.losses.training_fit if validation and validation.losses else None,
        is_still_improving=is_still_improving,
    )
    return [
        _add_command(finding, run, is_still_improving=is_still_improving) for finding in findings
    ]


def _add_command(finding: Finding, run: StoredRun, *, is_still_improving: bool) -> Finding:
    """Add the command that follows a finding's advice for this run, if there is one."""
    if finding.kind == "partly_learned" and is_still_improving:
        return replace(finding, advice=suggest_training_longer(run))
    if finding.kind != "suspect_labels":
        return finding
    command = ["mlx_report", "eval", get_run_argument(run), "--split", "train"]
    action = Action.from_arguments("To list them", *command)
    return replace(finding, advice=Advice.combine(finding.advice, action))


def _get_fine_tuning_rate(run: StoredRun) -> float:
    """Return a launcher's learning rate, or 0 for a loop, whose usual range is unknown."""
    return get_learning_rate(run) if run.launcher else 0


def _add_learning_rate_advice(
    run: StoredRun, findings: list[Finding], advisor: LearningRateAdvisor
) -> list[Finding]:
    """Add advice on the learning rate to the first finding that needs it, so none can disagree."""
    advised = list(findings)
    for index, finding in enumerate(findings):
        if finding.learning_rate_factor:
            suggestion = advisor.suggest(run, finding.learning_rate_factor)
            advised[index] = replace(finding, advice=Advice.combine(suggestion, finding.advice))
            break
    return advised


def _apply_rules(run: StoredRun) -> list[Finding]:
    """Return the findings of the rules and the launcher's stored notes, with the alarms first."""
    notes = [
        Finding(
            kind=note.kind,
            step=None,
            message=note.message,
            advice=Advice(note.advice),
            alarm=note.alarm,
            is_from_preflight=True,
        )
        for note in run.journals.history().notes
    ]
    # A note names the rows, so it says more than a rule's finding of the same kind.
    kinds = {note.kind for note in notes}
    findings = []
    with np.errstate(all="ignore"):  # Values near the float limit overflow, and give no finding.
        curves = RunCurves.from_run(run)
        for rule in RULES:
            if not kinds.isdisjoint([rule.kind, *rule.outranked_by]):
                continue
            finding = rule.detect(run, curves)
            if finding is not None:
                findings.append(finding)
                kinds.add(rule.kind)
    if run.status != "running" and kinds.isdisjoint(_EXPLAIN_BAD_ANSWERS):
        problems = _diagnose_stored_answers(run, is_still_improving="still_improving" in kinds)
        superseded = {
            kind for problem in problems for kind in _SUPERSEDED_KINDS.get(problem.kind, ())
        }
        findings = [*problems, *(finding for finding in findings if finding.kind not in superseded)]
    return sorted([*findings, *notes], key=lambda finding: not finding.alarm)
