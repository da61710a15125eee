"""One run as a console log shows it, and the corrections that its steps and speeds need."""

import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_report.utils.system.memory import is_out_of_memory
from mlx_report.utils.training_callback import Status

_SPEED_KEYS = ("iterations_per_second", "tokens_per_second")
_OVERSTATED_SPEED_RATIO = 1.8  # to the median speed


@dataclass
class LoggedReport:
    """The numbers of one line, or of one block of lines.

    Attributes:
        step: The step as it was printed.
        validates_after_step: The format is of a trainer that validates after a step's update.
    """

    step: int
    values: dict[str, float]
    validates_after_step: bool = False

    @property
    def is_validation(self) -> bool:
        return "val_loss" in self.values


class LoggedEnding(NamedTuple):
    """How a log says that a run ended."""

    status: Status
    reason: str | None


@dataclass
class LoggedRun:
    """Everything that a console log says about one run.

    Attributes:
        counts: Figures that belong to no step, such as the number of truncated batches.
        test: The results on the test set.
        saved: The step at which each weights file was last written, by its path.
    """

    reports: list[LoggedReport] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)
    saved: dict[str, int] = field(default_factory=dict)
    ending: LoggedEnding | None = None

    @property
    def has_reports(self) -> bool:
        return bool(self.reports or self.test)

    @property
    def ran_out_of_memory(self) -> bool:
        return self.ending is not None and is_out_of_memory(self.ending.reason or "")

    def build_records(self) -> list[tuple[int, dict[str, float]]]:
        """Correct the reports' speeds in place, and return their true steps and their values."""
        validation_offset = 1 if self._validates_before_step() else 0
        self._correct_last_speed()
        self._drop_overstated_speeds()
        records = [(0, self.counts)]
        for report in self.reports:
            offset = validation_offset if report.is_validation else 0
            records.append((max(report.step - offset, 0), report.values))
        last_step = max(step for step, _ in records)
        records.append((last_step, self.test))
        return [(step, values) for step, values in records if values]

    def infer_outcome(self) -> tuple[Status, str | None]:
        """Return the run's status and the reason for it."""
        training = self._get_training_reports()
        if training and not math.isfinite(training[-1].values["train_loss"]):
            return "diverged", "the training loss is not finite"
        if self.ending is not None:
            return self.ending
        last_step = training[-1].step if training else 0
        total = self.config.get("iters")
        if total is None and not self.test:
            return "finished", "assumed: the log gives no total number of steps"
        if total is not None and last_step < total:
            return "crashed", f"the log ends at step {last_step:,} of {total:,}"
        return "finished", None

    def _get_training_reports(self) -> list[LoggedReport]:
        return [report for report in self.reports if not report.is_validation]

    def _validates_before_step(self) -> bool:
        """Return whether `Iter N: Val` was measured before step N, as it is since mid-2024."""
        for first, second in itertools.pairwise(self.reports):
            if first.step == second.step and first.is_validation != second.is_validation:
                return first.is_validation
        if any(report.validates_after_step for report in self.reports):
            return False
        # The order changed months after lines with it/s had gained a learning rate and peak memory.
        training = (report.values for report in self._get_training_reports())
        timed = [values for values in training if "iterations_per_second" in values]
        if not timed or any("peak_memory" in values for values in timed):
            return True
        return len(timed) == 1 and "learning_rate" in timed[0]  # A single line may be cut off.

    def _drop_overstated_speeds(self) -> None:
        """Remove speeds that are far too high in the report after a validation.

        Some versions restart their clock at a validation, and still count all the window's steps.
        """
        pairs = itertools.pairwise(self.reports)
        after_validation = {id(report) for previous, report in pairs if previous.is_validation}
        for key in _SPEED_KEYS:
            timed = [report for report in self._get_training_reports() if key in report.values]
            suspects = [report for report in timed[1:] if id(report) in after_validation]
            if not suspects:
                continue
            reliable = [report for report in timed[1:] if id(report) not in after_validation]
            median = statistics.median(report.values[key] for report in [timed[0], *reliable])
            for report in suspects:
                if report.values[key] > _OVERSTATED_SPEED_RATIO * median:
                    values = report.values.items()
                    report.values = {
                        name: value for name, value in values if name not in _SPEED_KEYS
                    }

    def _correct_last_speed(self) -> None:
        """Correct the last report's it/s, if it covers fewer steps than a full window.

        The trainers divide a full window's steps by the short last window's time.
        """
        training = self._get_training_reports()
        if not training or training[-1].validates_after_step:
            return
        values = training[-1].values
        speed = values.get("iterations_per_second")
        if speed is None or "train_clip_ratio_total" in values:
            return
        steps = [0, *(report.step for report in training)]
        window = steps[-1] - steps[-2]
        if len(training) > 1:
            full_window = steps[-2] - steps[-3]
            if window < full_window:
                values["iterations_per_second"] = speed * window / full_window
        elif window == self.config.get("iters") and values.get("trained_tokens"):
            tokens_per_second = values.get("tokens_per_second", math.inf)
            speed_by_tokens = window * tokens_per_second / values["trained_tokens"]
            if speed > 1.05 * speed_by_tokens:
                values["iterations_per_second"] = speed_by_tokens
