"""Reading a run's stored validations and evaluations, and the verdicts that follow from them.

A "source" is the scorer and test set that some results of `eval` came from. A run may have
results from several sources for the same step.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from mlx_report.analysis import per_example
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.runs.history import History
from mlx_report.runs.results import Drift, Losses, PromptUsage, ResultFingerprint, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_weights_at_step, iter_weights
from mlx_report.utils.metrics import (
    MIN_EXAMPLES,
    VALIDATION_LOSS,
    Metric,
    MonitoredMetric,
    find_metric,
    make_logged_metric,
)

_RESULT_TYPES: dict[str, Any] = {"loss": Losses, "task": TaskScores, "drift": Drift}


def read_validation(run: StoredRun, step: int) -> Losses | None:
    """Read the per-example losses of the validation at a step, or None if there are none."""
    return run.journals.results(run.journals.history().validations.get(step), Losses)


def read_measurement(run: StoredRun, metric: Metric, step: int) -> Measurement:
    """Read a metric's per-example values at a step. The result is empty if there are none."""
    if metric.kind == "logged":
        return per_example.read_measurement(run, metric, step)
    if metric.kind == "validation":
        return Measurement.from_results(metric, read_validation(run, step))
    return Measurement.from_results(metric, _read_eval_results(run, metric.kind, step))


def find_per_example_metric(monitor: MonitoredMetric, runs: Collection[StoredRun]) -> Metric | None:
    """Return the per-example metric with which differences in a monitored metric are tested.

    Values that a loop logged under the monitored key are preferred to a built-in metric.
    """
    if any(per_example.list_steps(run, monitor.key) for run in runs):
        return make_logged_metric(monitor.key, monitor.mode)
    metric = find_metric(monitor.key)
    return replace(metric, mode=monitor.mode) if metric else None


def read_training_verdict(run: StoredRun) -> Verdict | None:
    """Return the verdict from a run's validations, or else from its logged per-example values.

    If the validations lack baselines that `eval` has measured for the same weights, the verdict
    of `eval` is returned instead.
    """
    validation = read_best_validation(run)
    if validation is None:
        return per_example.read_verdict(run)
    verdict = validation.verdict
    if verdict is None or (verdict.setup is not None and verdict.outcome is not None):
        return verdict
    best_verdict = read_verdict(run)
    return best_verdict if best_verdict and best_verdict.setup else verdict


def read_verdict(run: StoredRun) -> Verdict | None:
    """Return the verdict that is shown: from `read_best_evidence`, or from per-example values."""
    evidence = read_best_evidence(run)
    return evidence.verdict if evidence else per_example.read_verdict(run)


def read_best_evidence(run: StoredRun) -> Evaluation | None:
    """Return the results that say the most about the run's best weights.

    Results with every baseline come before those without, and scored answers before losses. Among
    equals, `eval` comes before the validation that chose the weights.
    """
    validation = read_best_validation(run)
    evaluation = read_evaluation(run, validation.step if validation else None)
    ranked = [
        (_rank_evidence(candidate, verdict), candidate)
        for candidate in (evaluation, validation)
        if candidate is not None and (verdict := candidate.verdict) is not None
    ]
    return max(ranked, key=lambda entry: entry[0])[1] if ranked else None


def _rank_evidence(evaluation: Evaluation, verdict: Verdict) -> tuple[bool, bool, int]:
    has_all_baselines = verdict.setup is not None and not verdict.awaits_baselines
    return has_all_baselines, evaluation.task is not None, min(verdict.base.examples, MIN_EXAMPLES)


def read_best_validation(run: StoredRun) -> Evaluation | None:
    """Read the validation of the run's best step, with that of step 0 as the base model's."""
    step = _pick_best_validated_step(run)
    if step is None:
        return None
    start = read_validation(run, 0)
    tuned = read_validation(run, step)
    if start is None or tuned is None:
        return None
    return combine_validations(run.journals.history(), step, start, tuned)


def combine_validations(history: History, step: int, start: Losses, tuned: Losses) -> Evaluation:
    """Join the best step's validation with that of step 0, which is the base model's."""
    losses = structs.replace(
        start,
        tuned=tuned.tuned,
        base=start.tuned,
        blind=tuned.blind,
        training_fit=tuned.training_fit,
    )
    candidates = history.count_candidates(VALIDATION_LOSS.key)
    return Evaluation(step, losses, tuned.task).as_best_of(candidates)


def _pick_best_validated_step(run: StoredRun) -> int | None:
    """Return the step of the best weights that were kept and validated, or of the best value."""
    history = run.journals.history()
    steps = {step for step in history.validations if step > 0}
    if not steps:
        return None
    kept = iter_weights(
        run, lambda weights: weights.step in steps and weights.kind != "rolled back"
    )
    best_kept = next(kept, None)
    if best_kept is not None:
        return best_kept.step
    monitor = run.objective or VALIDATION_LOSS
    curve = history.comparable_curve(monitor.key)
    value_by_step = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
    return min(sorted(steps), key=lambda step: monitor.cost(value_by_step.get(step)))


def overlaps_validation_set(run: StoredRun, evaluation: Evaluation) -> bool:
    """Return whether an evaluation shares half its rows with those that chose a run's best."""
    losses = evaluation.losses
    if losses is None:
        return False
    start = read_validation(run, 0)
    if start is None:  # Older runs have no per-example losses, which leaves only the file name.
        return Path(losses.file).name == "valid.jsonl"
    validated_ids = {loss.id for loss in start.tuned}
    shared = sum(loss.id in validated_ids for loss in losses.tuned)
    return 2 * shared >= min(len(validated_ids), len(losses.tuned))


def count_checkpoint_candidates(weights: Weights, evaluation: Evaluation) -> int:
    """Count the checkpoints that some weights were picked from, using an evaluation's rows.

    The count is 1 unless they are a run's best weights and the rows are its validation set.
    """
    run = weights.run
    if run and weights.kind == "best" and overlaps_validation_set(run, evaluation):
        return run.journals.history().count_candidates(VALIDATION_LOSS.key)
    return 1


def find_evaluated_checkpoints(adapter: Weights) -> list[Weights]:
    """Return the run's other weights that `eval` has losses for, named as `name @step`."""
    run = adapter.run
    if run is None:
        return []
    steps = run.journals.history().evaluations.by_step("loss").keys() - {adapter.step}
    checkpoints = []
    for step in sorted(steps):
        if weights := find_weights_at_step(run, step):
            checkpoints.append(weights.with_name(f"{adapter.name} @{weights.step}"))
    return checkpoints


def has_prompts(run: StoredRun) -> bool:
    """Return whether the run's validation rows are prompts with answers, and not plain text."""
    start = read_validation(run, 0)
    return start is not None and not start.is_plain_text


def read_usage(run: StoredRun) -> PromptUsage:
    """Return how the run's model has to be prompted, or the defaults if that was not stored."""
    start = read_validation(run, 0)
    return start.usage if start and start.usage else PromptUsage()


def read_evaluation(run: StoredRun, step: int | None = None) -> Evaluation | None:
    """Read the results that `eval` stored for a step, or None if there are none.

    The default step is the run's best if that was evaluated, and otherwise the latest that was.
    """
    index = run.journals.history().evaluations
    evaluated_steps: set[int] = set()
    for kind in _RESULT_TYPES:
        evaluated_steps.update(index.by_step(kind))
    if step is None and evaluated_steps:
        step = _pick_best_or_latest(run, evaluated_steps)
    if step is None or step not in evaluated_steps:
        return None
    return _read_evaluation_kinds(run, step, _RESULT_TYPES)


def read_evaluations(run: StoredRun, step: int | None = None) -> Iterator[Evaluation]:
    """Yield a separate evaluation for each source and kind of result, preferred sources first.

    The default step is chosen as in `read_evaluation`, for each of them.
    """
    for source in run.journals.history().evaluations.sources():
        view = run.preferring([source])
        index = view.journals.history().evaluations
        for kind in _RESULT_TYPES:
            if source not in index.sources(kind):
                continue
            evaluated_steps = index.by_step(kind)
            chosen_step = step or _pick_best_or_latest(run, evaluated_steps)
            if chosen_step in evaluated_steps:
                yield _read_evaluation_kinds(view, chosen_step, [kind])


def read_retention(run: StoredRun, step: int | None) -> Evaluation:
    """Read the latest results on the general questions and on regression rows, for a step."""
    index = run.journals.history().evaluations
    general, regression = (
        run.journals.results(index.find_latest(kind, step), Losses)
        for kind in ("task:general", "task:regression")
    )
    return Evaluation(step, None, general=general, regression=regression)


def with_stored_drift(evaluation: Evaluation, run: StoredRun) -> Evaluation:
    """Replace an evaluation's drift with that stored for the same weights and base, or with None.

    Drift is the KL divergence from the base model, on prompts outside the task.
    """
    fingerprint = evaluation.losses.basis if evaluation.losses else None
    for stored in read_evaluations(run, evaluation.step):
        if stored.drift is None or fingerprint is None:
            continue
        if stored.drift.basis == ResultFingerprint(fingerprint.weights, fingerprint.base):
            return replace(evaluation, drift=stored.drift)
    return replace(evaluation, drift=None)


def prefer_shared_sources(runs: list[StoredRun]) -> list[StoredRun]:
    """Return views of the runs that read `eval` results from the latest source that all share."""
    preferred = []
    for kind in _RESULT_TYPES:
        sources_by_run = [run.journals.history().evaluations.sources(kind) for run in runs]
        sources_by_run = [sources for sources in sources_by_run if sources]
        if len({sources[0] for sources in sources_by_run}) <= 1:
            continue
        for source in sources_by_run[0]:
            if all(source in sources for sources in sources_by_run):
                preferred.append(source)
                break
    return [run.preferring(preferred) for run in runs] if preferred else runs


def _read_evaluation_kinds(run: StoredRun, step: int, kinds: Collection[str]) -> Evaluation:
    """Read an evaluation that has only some kinds of result."""
    results = {kind: _read_eval_results(run, kind, step) for kind in kinds}
    return Evaluation(
        step=step, losses=results.get("loss"), task=results.get("task"), drift=results.get("drift")
    )


def _read_eval_results(run: StoredRun, kind: str, step: int) -> Any:
    """Read the losses, task scores or drift that `eval` stored for a step, or None."""
    event = run.journals.history().evaluations.by_step(kind).get(step)
    return run.journals.results(event, _RESULT_TYPES[kind])


def _pick_best_or_latest(run: StoredRun, steps: Collection[int]) -> int:
    """Return the run's best step if it is one of `steps`, or else the latest of them."""
    return run.best.step if run.best and run.best.step in steps else max(steps)
