"""What a rule says about a run."""

from collections.abc import Callable
from dataclasses import dataclass

from ..store.run import Run


@dataclass(frozen=True)
class Finding:
    """Something that happened in a run, and what to do about it."""

    kind: str
    step: int | None
    message: str  # what happened, with the evidence
    advice: str
    alarm: bool = True  # False for what is worth knowing about a healthy run


Rule = Callable[[Run], Finding | None]
