"""Programs end with `wandb.finish()` or `swanlab.finish()`, while the relay is a second behind."""

from typing import Any

from .relay import current_relay


class DeliverBeforeClosing:
    """Makes an SDK run's closing method wait for the relay on whose thread this is made."""

    def __init__(self, run: Any, method: str) -> None:
        self.closed = False
        self._run, self._method = run, method
        self._stock, self._relay = getattr(run, method), current_relay()
        setattr(run, method, self._close)

    def remove(self) -> None:
        if getattr(self._run, self._method) == self._close:
            setattr(self._run, self._method, self._stock)

    def _close(self, *args: Any, **kwargs: Any) -> Any:
        if self._relay is not None:
            self._relay.catch_up()
        self.closed = True
        return self._stock(*args, **kwargs)
