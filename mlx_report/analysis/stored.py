"""The measurements that a run has stored, and the verdicts that they give."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from mlx_report.analysis import per_example
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.verdict import Evaluation, Verdict
from mlx_report.runs.results import Drift, Losses, PromptUsage, ResultFingerprint, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_weights_at_step, iter_weights
from mlx_report.utils.metrics import (
    VALIDATION_LOSS,
    Metric,
    MonitoredMetric,
    find_metric,
    make_logged_metric,
)

_SHAPES: dict[str, Any] = {"loss": Losses, "task": TaskScores, "drift": Drift}


def read_validation(run: StoredRun, step: int) -> Losses | None:
    return run.journals.results(run.journals.history().validations.get(step), Losses)


def read_measurement(run: StoredRun, metric: Metric, step: int) -> Measurement:
    """It is empty if the run does not have the metric by example."""
    if metric.kind == "logged":
        return per_example.measurement(run, metric, step)
    if metric.kind == "validation":
        return Measurement.from_results(metric, read_validation(run, step))
    return Measurement.from_results(metric, _results(run, metric.kind, step))


def metric_of(objective: MonitoredMetric, runs: Collection[StoredRun]) -> Metric | None:
    """The one that tests an objective, if any of the runs has it by example."""
    if any(per_example.list_steps(run, objective.key) for run in runs):
        return make_logged_metric(objective.key, objective.mode)
    metric = find_metric(objective.key)
    return metric and replace(metric, mode=objective.mode)


def read_verdict(run: StoredRun) -> Verdict | None:
    """Of its validations, or else of what its loop logged by example.

    Where the validations lack controls that `eval` has measured for the same weights, it is that.
    """
    if not run.journals.history().validations:
        return per_example.verdict(run)
    found = read_best_validation(run)
    own = found.verdict if found else None
    if (
        own
        and (own.setup is None or own.outcome is None)
        and (later := read_evaluation(run, own.step))
    ):
        return later.verdict if later.verdict and later.verdict.setup else own
    return own


def read_best_validation(run: StoredRun) -> Evaluation | None:
    """The best weights that were kept and validated, or else the step with the best value."""
    history = run.journals.history()
    trained = {step for step in history.validations if step > 0}
    if not trained:
        return None
    kept = iter_weights(
        run, lambda weights: weights.step in trained and weights.kind != "rolled back"
    )
    step = next((weights.step for weights in kept), None)
    if step is None:
        objective = run.objective or VALIDATION_LOSS
        curve = history.comparable_curve(objective.key)
        values = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
        step = min(sorted(trained), key=lambda candidate: objective.cost(values.get(candidate)))
    start = read_validation(run, 0)
    tuned = read_validation(run, step)
    if start is None or tuned is None:
        return None
    losses = structs.replace(start, tuned=tuned.tuned, base=start.tuned, blind=tuned.blind)
    return Evaluation(step, losses, tuned.task).as_best_of(_count_validations(run))


def _count_validations(run: StoredRun) -> int:
    return run.journals.history().count_candidates(VALIDATION_LOSS.key)


def is_validation_set(run: StoredRun, evaluated: Evaluation) -> bool:
    """Return whether a run chose its best weights by these rows. Older runs leave only the name."""
    losses = evaluated.losses
    if losses is None:
        return False
    start = read_validation(run, 0)
    if start is None:
        return Path(losses.file).name == "valid.jsonl"
    validated_ids = {loss.id for loss in start.tuned}
    shared = sum(loss.id in validated_ids for loss in losses.tuned)
    return 2 * shared >= min(len(validated_ids), len(losses.tuned))


def count_checkpoint_candidates(weights: Weights, evaluated: Evaluation) -> int:
    """Count the checkpoints that some weights were chosen from, by the rows of an evaluation."""
    run = weights.run
    if run and weights.kind == "best" and is_validation_set(run, evaluated):
        return _count_validations(run)
    return 1


def find_evaluated_checkpoints(adapter: Weights) -> list[Weights]:
    """Return the other weights of an adapter's run that `eval` has results for."""
    run = adapter.run
    if run is None:
        return []
    steps = run.journals.history().evaluations.by_step("loss").keys() - {adapter.step}
    saves = filter(None, (find_weights_at_step(run, step) for step in sorted(steps)))
    return [save.with_name(f"{adapter.name} @{save.step}") for save in saves]


def has_prompts(run: StoredRun) -> bool:
    """Whether its validation rows can be asked and answered, which plain text cannot."""
    start = read_validation(run, 0)
    return start is not None and not start.is_plain_text


def read_usage(run: StoredRun) -> PromptUsage:
    """How its model has to be prompted, as far as that is known."""
    start = read_validation(run, 0)
    return start.usage if start and start.usage else PromptUsage()


def read_evaluation(run: StoredRun, step: int | None = None) -> Evaluation | None:
    """By default that of the run's best weights or, if they have had none, of the latest."""
    evaluations = run.journals.history().evaluations
    steps = {each for kind in _SHAPES for each in evaluations.by_step(kind)}
    if step is None and steps:
        step = _foremost(run, steps)
    if step is None or step not in steps:
        return None
    return Evaluation(step, *(_results(run, kind, step) for kind in _SHAPES))


def read_evaluations(run: StoredRun, step: int | None = None) -> Iterator[Evaluation]:
    """One for each kind of result under each scorer and test set, the leading ones first."""
    for source in run.journals.history().evaluations.sources():
        view = run.preferring([source])
        own = view.journals.history().evaluations
        for kind in (kind for kind in _SHAPES if source in own.sources(kind)):
            steps = own.by_step(kind)
            at = step or _foremost(run, steps)
            if at in steps:
                results = [_results(view, kind, at) if each == kind else None for each in _SHAPES]
                yield Evaluation(at, *results)


def add_stored_drift(measured: Evaluation, run: StoredRun) -> Evaluation:
    """What was just measured, with the drift that the run has of the same weights and base."""
    basis = measured.losses and measured.losses.basis
    wanted = basis and ResultFingerprint(basis.weights, basis.base)
    stored = (each.drift for each in read_evaluations(run, measured.step) if each.drift)
    return replace(measured, drift=next((d for d in stored if wanted and d.basis == wanted), None))


def on_shared_sources(runs: list[StoredRun]) -> list[StoredRun]:
    """The runs, with each kind of `eval`'s results from the latest source that all of them have."""
    preferred = []
    for kind in _SHAPES:
        sources = [run.journals.history().evaluations.sources(kind) for run in runs]
        sources = [each for each in sources if each]
        if len({each[0] for each in sources}) > 1:
            preferred += [one for one in sources[0] if all(one in each for each in sources)][:1]
    return [run.preferring(preferred) for run in runs] if preferred else runs


def _results(run: StoredRun, kind: str, step: int) -> Any:
    scored = run.journals.history().evaluations.by_step(kind).get(step)
    return run.journals.results(scored, _SHAPES[kind])


def _foremost(run: StoredRun, steps: Collection[int]) -> int:
    return run.best.step if run.best and run.best.step in steps else max(steps)
