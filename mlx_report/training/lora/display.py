"""What a fine-tune prints while it runs."""

import threading
import time
from collections.abc import Callable
from typing import Any, Self

from mlx_report.loop.progress import ProgressMeter
from mlx_report.utils.formatting import format_number, format_percent, format_significant

LONGEST_SILENCE = 55.0  # seconds, where the output is not a terminal

_FIELDS = {  # a report's key: its label and format
    "train_loss": ("loss", "#.4g"),
    "val_loss": ("val", "#.4g"),
    "val_answer_loss": ("answer", "#.4g"),
    "best_val_loss": ("best", "#.4g"),
    "epoch": ("epoch", ".2f"),
    "learning_rate": ("lr", ".1e"),
    "tokens_per_second": ("tok/s", None),
    "peak_memory": ("mem", "{:.3g} GB"),
}


_OF_A_VALIDATION: dict[str, Callable[[float], str]] = {
    "val_answer_loss": lambda loss: f"answer loss {format_number(loss)}",
    "val_answer_accuracy": lambda share: f"{format_percent(share)} right",
    "val_score": lambda score: f"score {format_significant(score, 3)}",
}


class _Latest:
    """A meter that reads the last value that it was given."""

    def __init__(self) -> None:
        self.reset()

    def update(self, value: float) -> None:
        self._value, self.empty = value, False

    def compute(self) -> float:
        return self._value

    def reset(self) -> None:
        self.empty = True


class Display(ProgressMeter):
    """The bar with the latest figures, and a line for each validation."""

    def __init__(self, total: int, first_step: int, clock: Callable[[], float]) -> None:
        super().__init__(total, first_step=first_step, clock=clock)
        for label, fmt in _FIELDS.values():
            self.register(label, _Latest(), fmt)
        self._latest_step, self._shown_at = first_step, time.monotonic()
        self._showing, self._closed = threading.RLock(), threading.Event()
        self._reminder = threading.Thread(target=self._remind, name="mlx-report log", daemon=True)

    def take(self, report: dict[str, Any]) -> None:
        self.update({_FIELDS[key][0]: value for key, value in report.items() if key in _FIELDS})

    def display(self, step: Any) -> str:
        with self._showing:
            self._shown_at = time.monotonic()
            return super().display(step)

    def advance(self, step: int) -> None:
        with self._showing:
            self._latest_step = step
            super().advance(step)

    def __enter__(self) -> Self:
        if not self._screen.is_live:
            self._reminder.start()
        return self

    def close(self) -> None:
        self._closed.set()
        if self._reminder.is_alive():
            self._reminder.join()
        super().close()

    def _remind(self) -> None:
        """A log must not fall silent, however long a step or a validation takes."""
        while not self._closed.wait(self._shown_at + LONGEST_SILENCE - time.monotonic()):
            with self._showing:
                if time.monotonic() >= self._shown_at + LONGEST_SILENCE:
                    self.display(self._latest_step)

    def show_validation(
        self, step: int, report: dict[str, Any], best: float | None, *, is_best: bool
    ) -> None:
        loss = report["val_loss"]
        self.take(report if best is None else report | {"best_val_loss": best})
        train = (
            "" if self["loss"].empty else f"train loss {format_number(self['loss'].compute())}, "
        )
        others = [words(report[key]) for key, words in _OF_A_VALIDATION.items() if key in report]
        figures = [
            f"validation loss {format_number(loss)}",
            f"perplexity {format_number(report['val_perplexity'])}",
        ]
        self.print(f"Step {step}: {train}{', '.join([*figures, *others, *['best'] * is_best])}")
        self.show_samples(report)
        if self._screen.is_live:  # A log has the line above; a bar would lag without this.
            self.display(step)

    def show_samples(self, report: dict[str, Any]) -> None:
        for key in report:
            if key.startswith("samples/"):
                text = " ".join(report[key].text.split())
                self.print(f"  {key}: {text if len(text) <= 66 else text[:63] + '...'}")
