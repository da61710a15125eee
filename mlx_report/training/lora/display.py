"""The progress bar and the validation lines that a fine-tune prints while it runs."""

import threading
import time
from collections.abc import Callable
from typing import Any, Self

from mlx_report.loop.progress.progress_meter import ProgressMeter
from mlx_report.utils.formatting import format_number, format_percent, format_significant

MAX_SILENCE_SECONDS = 55.0  # Between two lines, when the output is not a terminal.
_MAX_SAMPLE_CHARS = 66

# The label and the format in the progress bar of each reported metric.
_BAR_FIELDS = {
    "train_loss": ("loss", "#.4g"),
    "val_loss": ("val", "#.4g"),
    "val_answer_loss": ("answer", "#.4g"),
    "best_val_loss": ("best", "#.4g"),
    "epoch": ("epoch", ".2f"),
    "learning_rate": ("lr", ".1e"),
    "tokens_per_second": ("tok/s", None),
    "peak_memory": ("mem", "{:.3g} GB"),
}

# The metrics that a validation's line shows if they were measured.
_OPTIONAL_METRIC_FORMATTERS: dict[str, Callable[[float], str]] = {
    "val_answer_loss": lambda loss: f"answer loss {format_number(loss)}",
    "val_answer_accuracy": lambda accuracy: f"{format_percent(accuracy)} right",
    "val_score": lambda score: f"score {format_significant(score, 3)}",
}


class _LastValueMeter:
    """A meter whose reading is the last value that it was given."""

    def __init__(self) -> None:
        self.reset()

    def update(self, value: float) -> None:
        self._value = value
        self.empty = False

    def compute(self) -> float:
        return self._value

    def reset(self) -> None:
        self.empty = True


class TrainingDisplay(ProgressMeter):
    """Shows a progress bar with the latest metrics, and prints a line for each validation."""

    def __init__(self, total: int, first_step: int, clock: Callable[[], float]) -> None:
        super().__init__(total, first_step=first_step, clock=clock)
        for label, fmt in _BAR_FIELDS.values():
            self.register(label, _LastValueMeter(), fmt)
        self._heartbeat_step = first_step
        self._last_line_time = time.monotonic()
        self._display_lock = threading.RLock()
        self._stop_heartbeat = threading.Event()
        self._heartbeat = threading.Thread(
            target=self._run_heartbeat, name="mlx-report log", daemon=True
        )

    def update_from_report(self, report: dict[str, Any]) -> None:
        """Update the bar's fields from a report, ignoring the metrics that it does not show."""
        self.update(
            {_BAR_FIELDS[key][0]: value for key, value in report.items() if key in _BAR_FIELDS}
        )

    def display(self, step: Any) -> str:
        """Show the latest metrics at a step, and return the line."""
        with self._display_lock:
            self._last_line_time = time.monotonic()
            return super().display(step)

    def advance(self, step: int) -> None:
        """Move the bar to a step."""
        with self._display_lock:
            self._heartbeat_step = step
            super().advance(step)

    def __enter__(self) -> Self:
        if not self._screen.is_live:
            self._heartbeat.start()
        return self

    def close(self) -> None:
        """Stop the heartbeat thread, and close the bar."""
        self._stop_heartbeat.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        super().close()

    def _run_heartbeat(self) -> None:
        """Repeat the progress line, so that a log stays alive during a long step or validation."""
        while not self._stop_heartbeat.wait(self._seconds_until_heartbeat()):
            with self._display_lock:
                if self._seconds_until_heartbeat() <= 0:
                    self.display(self._heartbeat_step)

    def _seconds_until_heartbeat(self) -> float:
        return self._last_line_time + MAX_SILENCE_SECONDS - time.monotonic()

    def show_validation(
        self, step: int, report: dict[str, Any], best: float | None, *, is_best: bool
    ) -> None:
        """Print a validation's metrics and samples, and update the bar.

        Args:
            best: The best value of the monitored metric so far.
            is_best: Whether this validation achieved it.
        """
        self.update_from_report(report if best is None else report | {"best_val_loss": best})
        parts = []
        if not self["loss"].empty:
            parts.append(f"train loss {format_number(self['loss'].compute())}")
        parts.append(f"validation loss {format_number(report['val_loss'])}")
        parts.append(f"perplexity {format_number(report['val_perplexity'])}")
        for key, format_metric in _OPTIONAL_METRIC_FORMATTERS.items():
            if key in report:
                parts.append(format_metric(report[key]))
        if is_best:
            parts.append("best")
        self.print(f"Step {step}: {', '.join(parts)}")
        self.show_samples(report)
        if self._screen.is_live:  # A log already has the line above, but a bar would be stale.
            self.display(step)

    def show_samples(self, report: dict[str, Any]) -> None:
        """Print each text sample in a report, shortened to one line."""
        for key, sample in report.items():
            if key.startswith("samples/"):
                text = " ".join(sample.text.split())
                if len(text) > _MAX_SAMPLE_CHARS:
                    text = text[: _MAX_SAMPLE_CHARS - 3] + "..."
                self.print(f"  {key}: {text}")
