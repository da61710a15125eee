"""How a run stands."""

from typing import Literal, get_args

# Worst first: a job has the first status in this order that any of its ranks has.
Status = Literal["running", "crashed", "failed", "diverged", "interrupted", "stopped", "finished"]
STATUSES: tuple[Status, ...] = get_args(Status)
