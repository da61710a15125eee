"""The files of a run that `mlx_report clean` can delete, and those that have to stay."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_report.analysis.monitored_metrics import summarize_metrics
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import Weights, find_nearest_intermediate, iter_weights
from mlx_report.utils.metrics import infer_split

DeletableKind = Literal["checkpoints", "rolled-back bests", "numbered files", "whole run"]


class File(NamedTuple):
    """`names` counts its hard links."""

    inode: int
    names: int
    size: int


@dataclass(frozen=True)
class DeletableFiles:
    """One kind of one run's files."""

    kind: DeletableKind
    run: StoredRun
    files: dict[Path, File]

    @classmethod
    def from_paths(
        cls, kind: DeletableKind, run: StoredRun, paths: Iterable[Path]
    ) -> "DeletableFiles":
        statuses = {path: path.lstat() for path in paths}
        return cls(
            kind, run, {p: File(s.st_ino, s.st_nlink, s.st_size) for p, s in statuses.items()}
        )


def count_bytes_freed(items: Iterable[DeletableFiles]) -> list[int]:
    """By each, in turn. A file frees nothing until its last name goes."""
    gone, freed = Counter[File](), []
    for item in items:
        gone.update(item.files.values())
        freed.append(
            sum(file.size for file in set(item.files.values()) if gone[file] >= file.names)
        )
    return freed


def find_weights_to_keep(run: StoredRun, weights: list[Weights]) -> list[Weights]:
    """Those that have to stay, beside the best and the last, which never go.

    They are one copy of the final weights, and of each that is best by a held-out metric.
    """
    lasting = [each for each in weights if each.kind in ("best", "last")]
    steps = [each.step or 0 for each in weights if each.kind != "rolled back"]
    final = max((step for step in steps if step <= (run.summary.step or 0)), default=0)
    # A loop may count its checkpoints in epochs and its reports in batches, so go by their order.
    newest = next((each for each in weights if each.kind == "checkpoint"), None)
    winners, needed = _winning_steps(run), list[Weights]()
    # `compare` names a winner by its numbered save. A later run may overwrite one of those,
    # so the final weights are safer in a checkpoint.
    wanted = [each for each in weights if each.kind == "numbered" and each.step in winners]
    wanted += [each for each in weights if each is newest or each.step in (final, *winners)]
    wanted += _checkpoints_after(run, winners, weights)
    wanted += [each for each in weights if each.kind == "rolled back" and not _is_beaten(run, each)]
    for each in wanted:
        others = [*lasting, *needed]
        if each is newest:
            others = [other for other in others if other.kind != "numbered"]
        if not any(other.checksum == each.checksum for other in others):
            needed.append(each)
    return needed


def _checkpoints_after(
    run: StoredRun, reported: set[int | None], weights: list[Weights]
) -> list[Weights]:
    """Those that directly follow a report of one of these steps."""
    before = run.journals.history().report_step_by_checkpoint
    checkpoints = (each for each in weights if each.kind == "checkpoint")
    return [each for each in checkpoints if before.get(each.step or 0, -1) in reported]


def _winning_steps(run: StoredRun) -> set[int | None]:
    """Under each scorer and test set that the run has results of."""
    sources = run.journals.history().evaluations.sources()
    steps: set[int | None] = set()
    for view in [run, *(run.preferring([source]) for source in sources)]:
        found = summarize_metrics(view)
        steps |= {
            found[key].best_step for key in found if infer_split(key) in ("validation", "test")
        }
    if run.best and not run.best.path:
        save = find_nearest_intermediate(run, run.best.step)
        steps |= {run.best.step, save.step if save else None}
    return steps


def _is_beaten(run: StoredRun, rolled_back: Weights) -> bool:
    kept = next(iter_weights(run, lambda each: each.kind == "best"), None)
    own, best = rolled_back.score, kept.score if kept else None
    return bool(own and best and own.objective == best.objective and not own.beats(best))
