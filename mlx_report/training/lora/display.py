"""The progress bar and the validation lines that a fine-tune prints while it runs."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from mlx_report.loop.progress.progress_meter import ProgressMeter
from mlx_report.utils.formatting import (
    format_gigabytes,
    format_number,
    format_percent,
    format_significant,
)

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
    "peak_memory": ("mem", None),
}
# A log has these on the line of each validation, so its progress lines omit them.
_VALIDATION_KEYS = ("val_loss", "val_answer_loss", "best_val_loss")

# The metrics that a validation's line shows if they were measured.
_OPTIONAL_METRIC_FORMATTERS: dict[str, Callable[[float], str]] = {
    "val_answer_loss": lambda loss: f"answer loss {format_number(loss)}",
    "val_answer_accuracy": lambda accuracy: f"{format_percent(accuracy)} correct",
    "val_score": lambda score: f"score {format_significant(score, 3)}",
}


class _Validation(NamedTuple):
    step: int
    report: dict[str, Any]
    is_best: bool


class _LastValueMeter:
    """A meter whose reading is the last value that it was given."""

    def __init__(self) -> None:
        self.reset()

    def update(self, value: float | str) -> None:
        self._value = value
        self.empty = False

    def compute(self) -> float | str:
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
        self._postponed: _Validation | None = None
        self._last_line_time = time.monotonic()
        self._display_lock = threading.RLock()
        self._stop_heartbeat = threading.Event()
        self._heartbeat = threading.Thread(
            target=self._run_heartbeat, name="mlx-report log", daemon=True
        )

    def update_from_report(self, report: dict[str, Any]) -> None:
        """Update the bar's fields from a report, ignoring the metrics that it does not show."""
        for key, (label, _) in _BAR_FIELDS.items():
            if key not in report or (key in _VALIDATION_KEYS and not self._screen.is_live):
                continue
            value = report[key]
            self.update({label: format_gigabytes(value) if key == "peak_memory" else value})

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
        if self._postponed is not None:  # The run ended before its last validation.
            self._print_validation(self._postponed)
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

        mlx-lm validates before the last step, and we validate again after it. Only the second of
        those is printed.

        Args:
            best: The best value of the monitored metric so far.
            is_best: Whether this validation achieved it.
        """
        self.update_from_report(report if best is None else report | {"best_val_loss": best})
        validation = _Validation(step=step, report=report, is_best=is_best)
        if step and step + 1 == self.total:
            self._postponed = validation
        else:
            self._print_validation(validation)
        if self._screen.is_live:
            self.display(step)

    def _print_validation(self, validation: _Validation) -> None:
        report = validation.report
        parts = []
        if self._screen.is_live and not self["loss"].empty:  # A log has it on its progress lines.
            parts.append(f"train loss {format_number(self['loss'].compute())}")
        parts.append(f"validation loss {format_number(report['val_loss'])}")
        parts.append(f"perplexity {format_number(report['val_perplexity'])}")
        for key, format_metric in _OPTIONAL_METRIC_FORMATTERS.items():
            if key in report:
                parts.append(format_metric(report[key]))
        if validation.is_best:
            parts.append("best")
        elif self._postponed is not None and self._postponed.is_best:
            parts.append(f"best at step {self._postponed.step}")
        self._postponed = None
        self.print(f"Step {validation.step}: {', '.join(parts)}")
        self.show_samples(report)

    def show_samples(self, report: dict[str, Any]) -> None:
        """Print each text sample in a report, shortened to one line."""
        for key, sample in report.items():
            if key.startswith("samples/"):
                text = " ".join(sample.text.split())
                if len(text) > _MAX_SAMPLE_CHARS:
                    text = text[: _MAX_SAMPLE_CHARS - 3] + "..."
                self.print(f"  {key}: {text}")
