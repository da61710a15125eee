"""The interface between a training loop and whatever watches it.

How a run stands.
"""

from collections.abc import Iterator
from typing import Any, Literal, Protocol, get_args, runtime_checkable

Status = Literal["running", "crashed", "failed", "diverged", "interrupted", "stopped", "finished"]


"""How a run stands, worst first. A job has the first of these that any of its ranks has."""

STATUSES: tuple[Status, ...] = get_args(Status)


@runtime_checkable
class TrainingCallback(Protocol):
    """mlx-lm's two hooks. A subclass may override either and leave the other."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A protocol without one cannot be instantiated, and mlx-lm's class can.
        super().__init__(*args, **kwargs)

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Receive `iteration`, `train_loss` and whatever else the trainer measures."""
        return

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Receive `iteration`, `val_loss` and whatever else the trainer measures."""
        return


class StopTraining(Exception):  # Raising is the only way for a callback to end a trainer's loop.
    """A guard ends the run as `stopped` or `diverged`.

    A `with Reporter(...)` block records the status. It absorbs `stopped`, which is no error.
    """

    def __init__(self, reason: str, status: Status = "stopped") -> None:
        super().__init__(reason)
        self.status: Status = status


def iter_callbacks(callback: object) -> Iterator[Any]:
    """Yield a callback and all that it wraps through `wrapped_callback`, outermost first."""
    seen = set()
    while callback is not None and id(callback) not in seen:
        seen.add(id(callback))
        yield callback
        callback = getattr(callback, "__dict__", {}).get("wrapped_callback")


def get_exit_status(error: BaseException | None) -> tuple[Status, str | None]:
    """The status, and the reason for it, of a run that was left with this exception."""
    match error:
        case None | SystemExit(code=None | 0):
            return "finished", None
        case StopTraining():
            return error.status, str(error)
        case KeyboardInterrupt() | SystemExit(code=129 | 130 | 143):
            return "interrupted", None
        case _:
            return "failed", f"{type(error).__name__}: {error}"
