"""The `Finding` type, and the `@rule` decorator for the functions that detect findings.

They are kept apart from `rules.py`, which imports every module that defines a rule.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_report.analysis.findings.curves import RunCurves
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that happened in a run, and what to do about it.

    Attributes:
        message: What happened, with the evidence.
        alarm: False for something that is worth knowing about a healthy run.
        is_from_preflight: The launcher found it in the data or the settings.
        learning_rate_factor: What the learning rate should be multiplied by, if it seems wrong.
    """

    kind: str
    step: int | None
    message: str
    advice: Advice
    alarm: bool = True
    is_from_preflight: bool = False
    learning_rate_factor: float | None = None


Detector = Callable[[StoredRun, RunCurves], Finding | None]


@dataclass(frozen=True)
class Rule:
    """A detector of one kind of finding.

    It is skipped if the run already has a finding of that kind, or of a kind in `outranked_by`.
    """

    kind: str
    detect: Detector
    outranked_by: tuple[str, ...]


def rule(kind: str, *, outranked_by: tuple[str, ...] = ()) -> Callable[[Detector], Rule]:
    """Return a decorator that makes a function the rule for one kind of finding."""
    return lambda detect: Rule(kind, detect, outranked_by)
