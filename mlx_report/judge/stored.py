"""The measurements that a run has stored, and the verdicts that they give."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..core.metrics import VAL_ANSWER_LOSS, Metric, logged_metric, metric_for
from ..core.objective import Objective
from ..store.results import Basis, Drift, Losses, Task, Usage
from ..store.run import Run
from ..store.weights import weights_of
from . import logged
from .measurement import Measurement
from .verdict import Evaluation, Verdict

_SHAPES: dict[str, Any] = {"loss": Losses, "task": Task, "drift": Drift}


def validation(run: Run, step: int) -> Losses | None:
    return run.journals.results(run.journals.history().validations.get(step), Losses)


def measurement(run: Run, metric: Metric, step: int) -> Measurement:
    """It is empty if the run does not have the metric by example."""
    if metric.kind == "logged":
        return logged.measurement(run, metric, step)
    if metric.kind == "validation":
        return Measurement.of(metric, validation(run, step))
    return Measurement.of(metric, _results(run, metric.kind, step))


def metric_of(objective: Objective, runs: Collection[Run]) -> Metric | None:
    """The one that tests an objective, if any of the runs has it by example."""
    if any(logged.steps_of(run, objective.key) for run in runs):
        return logged_metric(objective.key, objective.mode)
    metric = metric_for(objective.key)
    return metric and replace(metric, mode=objective.mode)


def verdict(run: Run) -> Verdict | None:
    """Of its validations, or else of what its loop logged by example.

    Where the validations lack controls that `eval` has measured for the same weights, it is that.
    """
    if not run.journals.history().validations:
        return logged.verdict(run)
    found = validated(run)
    own = found.verdict if found else None
    if own and (own.setup is None or own.outcome is None) and (later := evaluation(run, own.step)):
        return later.verdict if later.verdict and later.verdict.setup else own
    return own


def validated(run: Run) -> Evaluation | None:
    """The best weights that were kept and validated, or else the step with the lowest loss."""
    history = run.journals.history()
    if not (trained := {step for step in history.validations if step > 0}):
        return None
    kept = weights_of(run, lambda each: each.step in trained and each.kind != "rolled back")
    step = next((each.step for each in kept), None)
    if step is None:
        has_answers = VAL_ANSWER_LOSS.key in history.keys()
        curve = history.comparable(VAL_ANSWER_LOSS.key if has_answers else "val_loss").finite()
        by_loss = curve.steps[curve.values.argsort(kind="stable")].tolist()
        step = next((each for each in by_loss if each in trained), None)
    start, own = validation(run, 0), validation(run, step) if step else None
    if start is None or own is None:
        return None
    picked_from = max(len(trained), own.picked_from)
    losses = structs.replace(
        start, tuned=own.tuned, base=start.tuned, blind=own.blind, picked_from=picked_from
    )
    task = own.task and structs.replace(own.task, picked_from=picked_from)
    return Evaluation(step, losses, task)


def has_prompts(run: Run) -> bool:
    """Whether its validation rows can be asked and answered, which plain text cannot."""
    start = validation(run, 0)
    return start is not None and not start.is_plain_text


def usage(run: Run) -> Usage:
    """How its model has to be prompted, as far as that is known."""
    start = validation(run, 0)
    return start.usage if start and start.usage else Usage()


def evaluation(run: Run, step: int | None = None) -> Evaluation | None:
    """By default that of the run's best weights or, if they have had none, of the latest."""
    evaluations = run.journals.history().evaluations
    steps = {each for kind in _SHAPES for each in evaluations.by_step(kind)}
    if step is None and steps:
        step = _foremost(run, steps)
    if step is None or step not in steps:
        return None
    return Evaluation(step, *(_results(run, kind, step) for kind in _SHAPES))


def evaluations(run: Run, step: int | None = None) -> Iterator[Evaluation]:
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


def with_its_drift(measured: Evaluation, run: Run) -> Evaluation:
    """What was just measured, with the drift that the run has of the same weights and base."""
    basis = measured.losses and measured.losses.basis
    wanted = basis and Basis(basis.weights, basis.base)
    stored = (each.drift for each in evaluations(run, measured.step) if each.drift)
    return replace(measured, drift=next((d for d in stored if wanted and d.basis == wanted), None))


def on_shared_sources(runs: list[Run]) -> list[Run]:
    """The runs, with each kind of `eval`'s results from the latest source that all of them have."""
    preferred = []
    for kind in _SHAPES:
        sources = [run.journals.history().evaluations.sources(kind) for run in runs]
        sources = [each for each in sources if each]
        if len({each[0] for each in sources}) > 1:
            preferred += [one for one in sources[0] if all(one in each for each in sources)][:1]
    return [run.preferring(preferred) for run in runs] if preferred else runs


def _results(run: Run, kind: str, step: int) -> Any:
    scored = run.journals.history().evaluations.by_step(kind).get(step)
    return run.journals.results(scored, _SHAPES[kind])


def _foremost(run: Run, steps: Collection[int]) -> int:
    return run.best.step if run.best and run.best.step in steps else max(steps)
