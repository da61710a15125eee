"""A journal's headline figures.

The writer stores them in its last line, which lets a finished run be listed without reading it.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mlx_report.runs import migrations
from mlx_report.runs.best import Score
from mlx_report.runs.events import End
from mlx_report.runs.follower import last_entry
from mlx_report.runs.history import History
from mlx_report.runs.layout import Header
from mlx_report.utils.config import to_json_number
from mlx_report.utils.metrics import VALIDATION_METRICS, MonitoredMetric, find_loss_key
from mlx_report.utils.training_callback import STATUSES, Status

_RECENT = 100


@dataclass(frozen=True)
class Summary:
    """Speeds are medians of the last hundred reports. A figure never reported is None."""

    step: int | None = None
    seconds: float | None = None  # without the pauses before resumes
    train_loss: float | None = None
    best_step: int | None = None
    best_val_loss: float | None = None
    tokens_per_second: float | None = None
    iterations_per_second: float | None = None
    peak_memory: float | None = None

    @classmethod
    def of(cls, history: History, best: Score | None = None) -> Self:
        """Its best step is that of the lowest validation loss, or a launcher's `best`."""

        def recent_median(key: str) -> float | None:
            values = history.curve(key).where(slice(-_RECENT, None)).finite().values
            with np.errstate(over="ignore"):
                return float(np.median(values)) if len(values) else None

        losses, peaks = history.loss("train").values, history.curve("peak_memory").finite()
        lowest = history.best(
            MonitoredMetric(find_loss_key(history.keys(), "validation") or "val_loss", "min")
        )
        if lowest and best and best.objective.key in VALIDATION_METRICS:
            curve = history.curve(lowest.objective.key)
            for value in curve.values[curve.steps == best.step].tolist():
                lowest = Score(lowest.objective, best.step, value)
        return cls(
            step=history.step,
            seconds=history.seconds,
            train_loss=float(losses[-1]) if len(losses) else None,
            best_step=lowest and lowest.step,
            best_val_loss=lowest and lowest.value,
            tokens_per_second=recent_median("tokens_per_second"),
            iterations_per_second=recent_median("iterations_per_second"),
            peak_memory=float(peaks.values.max()) if len(peaks.values) else None,
        )

    def stored(self) -> dict[str, Any]:
        return {name: to_json_number(v) for name, v in asdict(self).items() if v is not None}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        figures: dict[str, Any] = {
            field.name: (int if field.name.endswith("step") else float)(stored[field.name])
            for field in fields(cls)
            if field.name in stored
        }
        return cls(**figures)


@dataclass(frozen=True)
class RankState:
    """How one rank's journal stands. `best` is by the run's own objective."""

    status: Status
    reason: str | None
    summary: Summary
    best: Score | None


def job_state(ranks: Sequence[RankState]) -> RankState:
    """A job has its worst rank's status, and its first rank's figures."""
    worst = min(ranks, key=lambda state: STATUSES.index(state.status))
    return replace(ranks[0], status=worst.status, reason=worst.reason)


def current_state(history: History, header: Header) -> RankState:
    end = history.outcome()
    return RankState(end.status, end.reason, *_figures(history, header))


def figures_to_store(history: History, header: Header) -> dict[str, Any]:
    """The `summary` of an `end` line."""
    summary, best = _figures(history, header)
    if best is None:
        return summary.stored() | {"best": None}
    point = {"step": best.step, "value": best.value}
    return summary.stored() | {"best": asdict(best.objective) | point}


def stored_state(path: Path) -> RankState | None:
    """How a journal ended, if its last line says all of it."""
    if isinstance(end := last_entry(path), End):
        with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
            summary = Summary.from_stored(end.summary)
            return RankState(end.status, end.reason, summary, _stored_best(end.summary))
    return None


def _stored_best(stored: dict[str, Any]) -> Score | None:
    """Raises KeyError if only the journal can tell."""
    best = migrations.summary_with_its_best(stored)["best"]
    if best is None:
        return None
    return Score(msgspec.convert(best, MonitoredMetric), int(best["step"]), float(best["value"]))


def _figures(history: History, header: Header) -> tuple[Summary, Score | None]:
    objective = header.objective or history.find_default_objective()
    best = None if objective is None else history.best(objective)
    summary = Summary.of(history, best)
    return (summary if header.has_times else replace(summary, seconds=None)), best
