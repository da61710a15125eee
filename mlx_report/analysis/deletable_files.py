"""The files of a run that `mlx_report clean` can delete, and the weights that it must keep."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from mlx_report.analysis.monitored_metrics import summarize_metrics
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_nearest_intermediate, iter_weights
from mlx_report.utils.metrics import infer_split

DeletableKind = Literal["checkpoints", "rolled-back bests", "numbered files", "whole run"]


class FileStat(NamedTuple):
    """The identity and size of a file. All hard links to it have equal values."""

    inode: int
    hard_links: int
    size: int


@dataclass(frozen=True)
class DeletableFiles:
    """One run's deletable files of one kind, such as its checkpoints."""

    kind: DeletableKind
    run: StoredRun
    files: dict[Path, FileStat]

    @classmethod
    def from_paths(cls, kind: DeletableKind, run: StoredRun, paths: Iterable[Path]) -> Self:
        """Read the size and identity of each path, without following symbolic links."""
        files = {}
        for path in paths:
            stat = path.lstat()
            files[path] = FileStat(inode=stat.st_ino, hard_links=stat.st_nlink, size=stat.st_size)
        return cls(kind, run, files)


def count_bytes_freed(items: Iterable[DeletableFiles]) -> list[int]:
    """Return the bytes that each item frees, if the items are deleted in order.

    A file frees nothing until its last hard link is deleted.
    """
    deleted_links = Counter[FileStat]()
    freed = []
    for item in items:
        deleted_links.update(item.files.values())
        files = set(item.files.values())
        freed.append(sum(file.size for file in files if deleted_links[file] >= file.hard_links))
    return freed


def find_weights_to_keep(run: StoredRun, weights: list[Weights]) -> list[Weights]:
    """Return the weights that must be kept besides the best and the last, which always are.

    They are one copy of the final weights, and one copy of the best by each held-out metric.

    Args:
        run: The run that is being cleaned.
        weights: All of its weights, with the newest checkpoint before the other checkpoints.
    """
    always_kept = [saved for saved in weights if saved.kind in ("best", "last")]
    # A loop may count its checkpoints in epochs and its reports in batches, so go by their order.
    newest_checkpoint = next((saved for saved in weights if saved.kind == "checkpoint"), None)
    kept: list[Weights] = []
    for candidate in _find_valuable_weights(run, weights, newest_checkpoint):
        copies = [*always_kept, *kept]
        if candidate is newest_checkpoint:
            # A later run may overwrite a numbered file, so the final weights are safer here.
            copies = [copy for copy in copies if copy.kind != "numbered"]
        if not any(copy.checksum == candidate.checksum for copy in copies):
            kept.append(candidate)
    return kept


def _find_valuable_weights(
    run: StoredRun, weights: list[Weights], newest_checkpoint: Weights | None
) -> list[Weights]:
    """List every copy of the final and the best weights, the preferred copies first."""
    steps = [saved.step or 0 for saved in weights if saved.kind != "rolled back"]
    final_step = max((step for step in steps if step <= (run.summary.step or 0)), default=0)
    best_steps = _find_best_steps(run)
    # Numbered files come first, because `compare` names a winner by its numbered file.
    valuable = [saved for saved in weights if saved.kind == "numbered" and saved.step in best_steps]
    valuable += [
        saved
        for saved in weights
        if saved is newest_checkpoint or saved.step in (final_step, *best_steps)
    ]
    valuable += _find_checkpoints_after(run, best_steps, weights)
    valuable += [
        saved for saved in weights if saved.kind == "rolled back" and not _is_superseded(run, saved)
    ]
    return valuable


def _find_checkpoints_after(
    run: StoredRun, report_steps: set[int | None], weights: list[Weights]
) -> list[Weights]:
    """Return the checkpoints that were saved directly after a report at one of these steps."""
    report_before = run.journals.history().report_step_by_checkpoint
    return [
        saved
        for saved in weights
        if saved.kind == "checkpoint" and report_before.get(saved.step or 0, -1) in report_steps
    ]


def _find_best_steps(run: StoredRun) -> set[int | None]:
    """Return the best step of each held-out metric, under each scorer and test set of the run."""
    sources = run.journals.history().evaluations.sources()
    views = [run, *(run.preferring([source]) for source in sources)]
    steps: set[int | None] = set()
    for view in views:
        for key, summary in summarize_metrics(view).items():
            if infer_split(key) in ("validation", "test"):
                steps.add(summary.best_step)
    if run.best and not run.best.path:
        nearest = find_nearest_intermediate(run, run.best.step)
        steps.add(run.best.step)
        steps.add(nearest.step if nearest else None)
    return steps


def _is_superseded(run: StoredRun, rolled_back: Weights) -> bool:
    """Return whether the run's best weights are at least as good as some rolled-back ones."""
    best = next(iter_weights(run, lambda saved: saved.kind == "best"), None)
    old_score = rolled_back.score
    best_score = best.score if best else None
    if not old_score or not best_score:
        return False
    return old_score.objective == best_score.objective and not old_score.beats(best_score)
