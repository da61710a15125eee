"""Find the adapters at a path that could be exported, and select the best of them."""

from pathlib import Path

from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.analysis.findings.memorization import Memorization, find_memorization
from mlx_report.analysis.stored_results import find_evaluated_checkpoints
from mlx_report.evaluation.checkpoints import find_weights_to_evaluate
from mlx_report.evaluation.evaluator import ModelResult, rank_results
from mlx_report.runs.weights import Weights, find_best_weights
from mlx_report.utils.messages import UsageError, warn

_MAX_LISTED_ADAPTERS = 5


def find_candidates(path: str) -> list[Weights]:
    """Return each run's main weights at a path, and its other checkpoints that `eval` has scored.

    If the path names specific weights, only those are returned.

    Raises:
        UsageError: The path has no adapters, or has weights that cannot be exported.
    """
    adapters = find_weights_to_evaluate([path])
    if adapters[0].is_whole_model:
        raise UsageError(f"{path} is a full model, but ship needs a run or an adapter folder")
    if any(adapter.training_config.training_mode == "pictures" for adapter in adapters):
        raise UsageError(
            "ship does not support mlx-vlm weights. You can still score them with `mlx_report eval`"
        )
    if any(_names_specific_weights(path, adapter) for adapter in adapters):
        return adapters
    candidates = []
    for adapter in adapters:
        candidates.append(adapter)
        candidates.extend(find_evaluated_checkpoints(adapter))
    return candidates


def find_memorized_weights(path: str, candidates: list[Weights]) -> Memorization | None:
    """Return the weights that recall the most training answers, among runs that do not generalize.

    If the path names specific weights, no others are considered.
    """
    runs = dict.fromkeys(weights.run for weights in candidates if weights.run)
    memorizations = [result for result in map(find_memorization, runs) if result]
    if any(_names_specific_weights(path, weights) for weights in candidates):
        steps = {weights.step for weights in candidates}
        memorizations = [result for result in memorizations if result.weights.step in steps]
    return max(
        memorizations, key=lambda result: result.fit.reproduced / result.fit.rows, default=None
    )


def _names_specific_weights(path: str, weights: Weights) -> bool:
    """Return whether a path points at these weights, other than as their run's adapter folder."""
    resolved = Path(path).resolve()
    if resolved != weights.path.resolve():
        return False
    return weights.run is None or resolved != weights.run.adapter_folder.resolve()


def select_best_result(results: list[ModelResult]) -> ModelResult:
    """Return the result with the best task score or, if the task was not scored, the best loss.

    Raises:
        UsageError: The results are not comparable.
    """
    ranking = rank_results(results)
    if ranking.outcome == "not_comparable":
        raise _make_ranking_error([result.adapter for result in results if result.adapter])
    best = ranking.order[0]
    if len(ranking.order) > 1:
        criterion = "task score" if best.evaluation.task else "loss"
        caveat = "" if ranking.outcome == "win" else ", but its lead is within the margin of error"
        warn(f"of {len(ranking.order)} adapters, {best.name} has the best {criterion}{caveat}")
    return best


def select_best_by_validation(adapters: list[Weights]) -> Weights:
    """Return the adapter whose run validated best, for when there are no rows to evaluate on.

    Raises:
        UsageError: The adapters are not the best weights of distinct, comparable runs.
    """
    if len(adapters) == 1:
        return adapters[0]
    adapters_by_run = {}
    for adapter in adapters:
        if adapter.run:
            best_weights = find_best_weights(adapter.run)
            if best_weights and best_weights.step == adapter.step:
                adapters_by_run[adapter.run] = adapter
    if len(adapters_by_run) != len(adapters):
        raise _make_ranking_error(adapters)
    comparison = compare_runs(list(adapters_by_run))
    winner = comparison.winner
    if winner is None or comparison.ranking.mismatches:
        raise _make_ranking_error(adapters)
    best = next(adapter for run, adapter in adapters_by_run.items() if run.path == winner.path)
    warn(f"of {len(adapters)} runs, {best.name} has the best validation score")
    return best


def _make_ranking_error(adapters: list[Weights]) -> UsageError:
    """Return the error that asks the user to name one of several adapters."""
    examples = ", ".join(str(adapter.file) for adapter in adapters[:_MAX_LISTED_ADAPTERS])
    return UsageError(
        f"these {len(adapters)} adapters cannot be ranked. Name one, such as: {examples}"
    )
