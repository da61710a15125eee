"""Which weights at a path may be the ones to ship."""

from pathlib import Path

from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.analysis.stored import find_evaluated_checkpoints
from mlx_report.evaluation.checkpoints import find_adapters
from mlx_report.evaluation.evaluator import ModelResult, rank_results
from mlx_report.runs.weights import Weights, find_best_weights
from mlx_report.utils.messages import UsageError, warn


def find_candidates(path: str) -> list[Weights]:
    """Each run's result, and any other of its saves that `eval` has scored. Raises UsageError."""
    adapters = find_adapters([path])
    if adapters[0].is_whole_model:
        raise UsageError(f"{path} is a whole model, and ship takes a run or an adapter folder")
    if any(adapter.training_config.training_mode == "pictures" for adapter in adapters):
        raise UsageError("ship does not take mlx-vlm's weights. `mlx_report eval` scores them")
    if any(
        Path(path).resolve() == each.path.resolve() != _folder_of_its_run(each) for each in adapters
    ):
        return adapters  # These very weights were named.
    return [
        each for adapter in adapters for each in (adapter, *find_evaluated_checkpoints(adapter))
    ]


def _folder_of_its_run(weights: Weights) -> Path | None:
    return weights.run.adapter_folder.resolve() if weights.run else None


def leader_of(results: list[ModelResult]) -> ModelResult:
    """By the task where it was scored. Raises UsageError if they do not compare."""
    ranking = rank_results(results)
    if ranking.outcome == "not_comparable":
        raise _cannot_rank([each.adapter for each in results if each.adapter])
    leader = ranking.order[0]
    if len(ranking.order) > 1:
        by = "score at the task" if leader.evaluation.task else "loss"
        clearly = "" if ranking.outcome == "win" else ", though not clearly"
        warn(f"of {len(ranking.order)} adapters, {leader.name} has the best {by}{clearly}")
    return leader


def leader_by_validation(adapters: list[Weights]) -> Weights:
    """For want of rows to score them on. Raises UsageError unless their runs can tell."""
    if len(adapters) == 1:
        return adapters[0]
    bests = {
        a.run: a
        for a in adapters
        if a.run and (best := find_best_weights(a.run)) and best.step == a.step
    }
    comparison = compare_runs(list(bests)) if len(bests) == len(adapters) else None
    if comparison is None or comparison.winner is None or comparison.ranking.mismatches:
        raise _cannot_rank(adapters)
    chosen = next(each for run, each in bests.items() if run.path == comparison.winner.path)
    warn(f"of {len(adapters)} runs, {chosen.name} has the best validation")
    return chosen


def _cannot_rank(adapters: list[Weights]) -> UsageError:
    listed = ", ".join(str(each.file) for each in adapters[:5])
    return UsageError(
        f"these {len(adapters)} adapters cannot be ranked. Name one, such as: {listed}"
    )
