"""Compute a journal's status and main figures.

The writer stores them in the last line, so that a finished run can be listed without reading it.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mlx_report.runs import migrations
from mlx_report.runs.best import MonitoredScore
from mlx_report.runs.events import End
from mlx_report.runs.follower import read_last_entry
from mlx_report.runs.history import History
from mlx_report.runs.layout import Header
from mlx_report.utils.config import to_json_number
from mlx_report.utils.metrics import VALIDATION_METRICS, MonitoredMetric, find_loss_key
from mlx_report.utils.training_callback import STATUSES, Status

_RECENT_REPORTS = 100


@dataclass(frozen=True)
class Summary:
    """A run's main figures. One that was never reported is None.

    The speeds are medians of the last hundred reports.
    """

    step: int | None = None
    seconds: float | None = None  # without the pauses before resumes
    train_loss: float | None = None
    best_step: int | None = None
    best_val_loss: float | None = None
    tokens_per_second: float | None = None
    iterations_per_second: float | None = None
    peak_memory: float | None = None

    @classmethod
    def from_history(cls, history: History, best: MonitoredScore | None = None) -> Self:
        """Summarize a journal.

        Args:
            best: The run's best score. If it is of a launcher's validation metric, its step is
                the best step. Otherwise that is the step of the lowest validation loss.
        """
        losses = history.loss("train").values
        peaks = history.curve("peak_memory").finite().values
        best_loss = _find_best_val_loss(history, best)
        return cls(
            step=history.step,
            seconds=history.seconds,
            train_loss=float(losses[-1]) if len(losses) else None,
            best_step=None if best_loss is None else best_loss.step,
            best_val_loss=None if best_loss is None else best_loss.value,
            tokens_per_second=_compute_recent_median(history, "tokens_per_second"),
            iterations_per_second=_compute_recent_median(history, "iterations_per_second"),
            peak_memory=float(peaks.max()) if len(peaks) else None,
        )

    def to_stored(self) -> dict[str, Any]:
        """Return the figures that are known, as JSON values."""
        figures = asdict(self)
        return {name: to_json_number(value) for name, value in figures.items() if value is not None}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a summary from the result of `to_stored`."""
        figures: dict[str, Any] = {}
        for field in fields(cls):
            if field.name in stored:
                convert = int if field.name.endswith("step") else float
                figures[field.name] = convert(stored[field.name])
        return cls(**figures)


def _compute_recent_median(history: History, key: str) -> float | None:
    values = history.curve(key).where(slice(-_RECENT_REPORTS, None)).finite().values
    with np.errstate(over="ignore"):
        return float(np.median(values)) if len(values) else None


def _find_best_val_loss(history: History, best: MonitoredScore | None) -> MonitoredScore | None:
    """Return the validation loss at the step of a launcher's `best`, or else the lowest one."""
    key = find_loss_key(history.keys(), "validation") or "val_loss"
    lowest = history.best(MonitoredMetric(key, "min"))
    if lowest and best and best.objective.key in VALIDATION_METRICS:
        curve = history.curve(key)
        losses = curve.values[curve.steps == best.step]
        if len(losses):
            return MonitoredScore(lowest.objective, best.step, float(losses[-1]))
    return lowest


@dataclass(frozen=True, kw_only=True)
class RankState:
    """The status and figures of one rank's journal. `best` is by the run's monitored metric."""

    status: Status
    reason: str | None
    summary: Summary
    best: MonitoredScore | None


def combine_rank_states(states: Sequence[RankState]) -> RankState:
    """Return a distributed run's state: its worst rank's status, with its first rank's figures."""
    worst = min(states, key=lambda state: STATUSES.index(state.status))
    return replace(states[0], status=worst.status, reason=worst.reason)


def compute_rank_state(history: History, header: Header) -> RankState:
    """Compute a rank's state from its whole journal."""
    end = history.outcome()
    summary, best = _summarize(history, header)
    return RankState(status=end.status, reason=end.reason, summary=summary, best=best)


def compute_stored_summary(history: History, header: Header) -> dict[str, Any]:
    """Compute the `summary` field of an `end` event."""
    summary, best = _summarize(history, header)
    stored_best = None
    if best is not None:
        stored_best = asdict(best.objective) | {"step": best.step, "value": best.value}
    return summary.to_stored() | {"best": stored_best}


def read_final_state(path: Path) -> RankState | None:
    """Read a rank's state from its journal's last line. None if that has no complete summary."""
    end = read_last_entry(path)
    if not isinstance(end, End):
        return None
    with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
        return RankState(
            status=end.status,
            reason=end.reason,
            summary=Summary.from_stored(end.summary),
            best=_parse_stored_best(end.summary),
        )
    return None


def _parse_stored_best(stored: dict[str, Any]) -> MonitoredScore | None:
    """Return a stored summary's best score, or raise KeyError if the summary does not say."""
    best = migrations.upgrade_summary(stored)["best"]
    if best is None:
        return None
    return MonitoredScore(
        msgspec.convert(best, MonitoredMetric), int(best["step"]), float(best["value"])
    )


def _summarize(history: History, header: Header) -> tuple[Summary, MonitoredScore | None]:
    """Return a journal's summary, and its best score by the monitored metric."""
    objective = header.objective or history.find_default_objective()
    best = None if objective is None else history.best(objective)
    summary = Summary.from_history(history, best)
    if not header.has_times:
        summary = replace(summary, seconds=None)
    return summary, best
