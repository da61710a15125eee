"""How a run stands."""

from typing import Literal, get_args

Status = Literal["running", "crashed", "failed", "diverged", "interrupted", "stopped", "finished"]
"""How a run stands, worst first. A job has the first of these that any of its ranks has."""

STATUSES: tuple[Status, ...] = get_args(Status)
