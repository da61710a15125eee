"""The callback interface between a training loop and its observers, and the status of a run."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol, get_args, runtime_checkable

# Ordered worst first. A distributed job has the first of these that any of its ranks has.
Status = Literal["running", "crashed", "failed", "diverged", "interrupted", "stopped", "finished"]
STATUSES: tuple[Status, ...] = get_args(Status)


@runtime_checkable
class TrainingCallback(Protocol):
    """The two hooks that mlx-lm's trainer calls. A subclass may override either or both."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # mlx-lm's class can be instantiated, and a protocol needs an `__init__` for that.
        super().__init__(*args, **kwargs)

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Receive `iteration`, `train_loss` and whatever else the trainer measures."""
        return

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Receive `iteration`, `val_loss` and whatever else the trainer measures."""
        return


class StopTraining(Exception):  # noqa: N818 - The name is public, and a stop is not an error.
    """Raised by a guard to end the run with the status `stopped` or `diverged`.

    Raising is the only way for a callback to end a trainer's loop. A `with Reporter(...)` block
    records the status, and suppresses the exception if that is `stopped`, which is not an error.
    """

    def __init__(self, reason: str, status: Status = "stopped") -> None:
        super().__init__(reason)
        self.status: Status = status


def iter_callbacks(callback: object) -> Iterator[Any]:
    """Yield a callback and all that it wraps through `wrapped_callback`, outermost first."""
    seen_ids = set()
    while callback is not None and id(callback) not in seen_ids:
        seen_ids.add(id(callback))
        yield callback
        callback = getattr(callback, "__dict__", {}).get("wrapped_callback")


def get_exit_status(error: BaseException | None) -> tuple[Status, str | None]:
    """Return the status of a run that ended with this exception (or none), and the reason."""
    match error:
        case None | SystemExit(code=None | 0):
            return "finished", None
        case StopTraining():
            return error.status, str(error)
        case KeyboardInterrupt() | SystemExit(code=129 | 130 | 143):  # SIGHUP, SIGINT, SIGTERM
            return "interrupted", None
        case _:
            return "failed", f"{type(error).__name__}: {error}"
