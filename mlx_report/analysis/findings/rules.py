"""What went wrong in a run. Every rule is a pure function of the stored run."""

import functools
from dataclasses import replace

import numpy as np

from mlx_report.analysis.findings import learning_rules, machine_rules, setup_rules, stability_rules
from mlx_report.analysis.findings.curves import Curves
from mlx_report.analysis.findings.finding import Finding, Rule
from mlx_report.analysis.findings.learning_rates import Rates, runs_beside
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice

RULES: tuple[Rule, ...] = (  # gravest first, and so each after those that outrank it
    stability_rules.divergence,
    machine_rules.crash,
    stability_rules.relapse,
    stability_rules.nan_validation,
    learning_rules.no_learning,
    learning_rules.overfitting,
    learning_rules.untrained_best,
    learning_rules.endless_samples,
    stability_rules.loss_spike,
    stability_rules.non_finite_loss,
    setup_rules.truncated,
    setup_rules.warmup,
    machine_rules.swapping,
    machine_rules.memory_growth,
    machine_rules.large_cache,
    machine_rules.slowdown,
    machine_rules.straggler,
    setup_rules.validation_subsets,
    learning_rules.still_improving,
)


def diagnose_run(run: StoredRun) -> list[Finding]:
    """Alarms come first."""
    return findings_of([run])[run]


def findings_of(runs: list[StoredRun]) -> dict[StoredRun, list[Finding]]:
    """Advice on a rate draws on the other runs or, for a single one, on those beside it."""
    found = functools.cache(_findings)

    def factor_of(run: StoredRun) -> float | None:
        return next((each.rate_factor for each in found(run) if each.rate_factor), None)

    rates = Rates(runs if runs[1:] else runs_beside(runs[0]), factor_of)
    return {run: _with_a_rate(run, found(run), rates) for run in runs}


def _with_a_rate(run: StoredRun, found: list[Finding], rates: Rates) -> list[Finding]:
    """Only the gravest finding speaks of the rate, so that no two can disagree."""
    for at, each in enumerate(found):
        if each.rate_factor:
            advice = Advice.combine(rates.advice_for(run, each.rate_factor), each.advice)
            return [*found[:at], replace(each, advice=advice), *found[at + 1 :]]
    return found


def _findings(run: StoredRun) -> list[Finding]:
    noted = [
        Finding(
            note.kind, None, note.message, Advice(note.advice), note.alarm, is_from_preflight=True
        )
        for note in run.journals.history().notes
    ]
    # A note names the rows, so it says more than a rule's finding of the same kind.
    found, kinds = [], {each.kind for each in noted}
    with np.errstate(all="ignore"):  # Values near the float limit overflow to no finding.
        curves = Curves.of(run)
        for rule in RULES:
            is_asked = kinds.isdisjoint([rule.kind, *rule.outranked_by])
            if is_asked and (finding := rule.test(run, curves)):
                found.append(finding)
                kinds.add(rule.kind)
    return sorted([*found, *noted], key=lambda finding: not finding.alarm)
