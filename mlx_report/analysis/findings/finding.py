"""What a rule says about a run."""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_report.analysis.findings.curves import Curves
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice


@dataclass(frozen=True)
class Finding:
    """Something that happened in a run, and what to do about it."""

    kind: str
    step: int | None
    message: str  # what happened, with the evidence
    advice: Advice
    alarm: bool = True  # False for what is worth knowing about a healthy run
    is_from_preflight: bool = False  # The launcher found it in the data or the settings.
    rate_factor: float | None = None  # by which the learning rate seems to be off


Test = Callable[[StoredRun, Curves], Finding | None]


@dataclass(frozen=True)
class Rule:
    """It is not asked once there is a finding of its own kind, or of one that outranks it."""

    kind: str
    test: Test
    outranked_by: tuple[str, ...]


def rule(*, outranked_by: tuple[str, ...] = ()) -> Callable[[Test], Rule]:
    """Make a rule of a function that is named for its kind of finding."""
    return lambda test: Rule(test.__name__, test, outranked_by)
