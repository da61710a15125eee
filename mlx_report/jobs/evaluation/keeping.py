"""An evaluation's results go to the run that made the weights, and on to its trackers."""

import math
import time
from typing import Any

from ...analysis.intervals import ENOUGH_EXAMPLES
from ...core.digest import digest
from ...core.messages import UsageError, describe, notify
from ...store.events import Entry, Report
from ...store.examples import KEYS, Kind, Losses, Task, read_results, to_store
from ...store.journal import add_to_ended_run
from ...store.run import Run
from .evaluate import Result


def keep(result: Result) -> Run | None:
    """The run that now has the result, if there is one."""
    run, evaluation = result.adapter and result.adapter.run, result.evaluation
    figures = evaluation.figures()
    if not run or evaluation.step is None or not math.isfinite(figures["eval/nll"]):
        return None
    if not result.is_as_trained:
        notify(f"the result is not kept with {run.path}, since it is on another base model")
        return None
    asked, available = len(result.exam.examples), len(result.exam.source.rows)
    is_a_glance = asked < min(available, ENOUGH_EXAMPLES)
    entries: list[Entry] = []
    files, values = [], dict[str, float]()
    kinds: dict[Kind, Any] = {"loss": evaluation.losses, "task": evaluation.task}
    kinds["drift"] = evaluation.drift
    for kind, results in kinds.items():
        basis = digest(sorted(_rows(results)))
        if results and _may_replace_earlier(Run(run.path), kind, results, basis, is_a_glance):
            scored, file = to_store(run.path, evaluation.step, kind, results, basis)
            entries.append(scored)
            files += file
            values |= {key: figures[key] for key in KEYS[kind]}
    if not entries:
        return None
    try:
        add_to_ended_run(run.path, [*entries, Report(evaluation.step, time.time(), values)], files)
    except (OSError, UsageError) as error:
        notify(f"the result is not kept with {run.path} ({describe(error)})")
        return None
    return run


def _may_replace_earlier(run: Run, kind: Kind, results: Any, basis: str, is_a_glance: bool) -> bool:
    """A quick look at a few rows must not cost the fuller result."""
    scored = next(iter(run.journals.history().scored[kind].values()), None)
    if scored is None or scored.basis == basis:
        return True
    earlier = read_results(run.path, scored, type(results))
    now, before = _rows(results), _rows(earlier)
    if now < before or (is_a_glance and len(now) < len(before)):
        notify(f"{run.name} keeps its earlier {kind} result, which is of more rows")
        return False
    notify(f"this replaces the {kind} result of {run.name}, which was measured in another way")
    return True


def _rows(results: Any) -> set[Any]:
    """What results were measured on, and how."""
    if isinstance(results, Task):
        how = results.scorer, results.scorer_version, results.max_tokens
        return {(each.id, how) for each in results.questions}
    if isinstance(results, Losses):
        return {(each.id, each.form) for each in results.tuned}
    return {each.prompt for each in results.prompts} if results else set()
