"""One run as a log shows it, and what it takes to make its numbers mean what ours mean."""

import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from mlx_report.utils.system.memory import is_out_of_memory
from mlx_report.utils.training_callback import Status

_SPEEDS = ("iterations_per_second", "tokens_per_second")


@dataclass
class LoggedReport:
    """The numbers of one line, or of one block of lines."""

    step: int  # as printed
    values: dict[str, float]
    validates_after_step: bool = False  # known from the format

    @property
    def is_validation(self) -> bool:
        return "val_loss" in self.values


@dataclass
class LoggedRun:
    """`facts` are counts that belong to no step, and `ending` is how the log says it ended."""

    reports: list[LoggedReport] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)
    saved: dict[str, int] = field(default_factory=dict)  # the step that each file was last given
    ending: tuple[Status, str | None] | None = None

    @property
    def has_reports(self) -> bool:
        return bool(self.reports or self.test)

    @property
    def ran_out_of_memory(self) -> bool:
        return is_out_of_memory((self.ending and self.ending[1]) or "")

    def records(self) -> list[tuple[int, dict[str, float]]]:
        lead = self._validation_lead()
        self._correct_last_speed()
        self._drop_overstated_speeds()
        records = [
            (max(r.step - lead, 0) if r.is_validation else r.step, r.values) for r in self.reports
        ]
        last = max((step for step, _ in records), default=0)
        return [entry for entry in [(0, self.facts), *records, (last, self.test)] if entry[1]]

    def outcome(self) -> tuple[Status, str | None]:
        training = self._training()
        if training and not math.isfinite(training[-1].values["train_loss"]):
            return "diverged", "the training loss is not finite"
        if self.ending is not None:
            return self.ending
        last, total = training[-1].step if training else 0, self.config.get("iters")
        if total is None:
            return "finished", None if self.test else "as far as the log says"
        if last < total:
            return "crashed", f"the log ends at step {last:,} of {total:,}"
        return "finished", None

    def _training(self) -> list[LoggedReport]:
        return [report for report in self.reports if not report.is_validation]

    def _validation_lead(self) -> int:
        """1 if `Iter N: Val` came before step N, as it has since mid-2024; 0 if after."""
        for first, second in zip(self.reports, self.reports[1:], strict=False):
            if first.step == second.step and first.is_validation != second.is_validation:
                return int(first.is_validation)
        if any(report.validates_after_step for report in self.reports):
            return 0
        # Validation moved months after lines with it/s had gained a rate and the peak memory.
        timed = [r.values for r in self._training() if "iterations_per_second" in r.values]
        if not timed or any("peak_memory" in values for values in timed):
            return 1
        return int(len(timed) == 1 and "learning_rate" in timed[0])  # One line may be cut off.

    def _drop_overstated_speeds(self) -> None:
        """Some versions restart their clock at a validation, and still count the whole window."""
        follows = {id(b) for a, b in itertools.pairwise(self.reports) if a.is_validation}
        for key in _SPEEDS:
            timed = [report for report in self._training() if key in report.values]
            usual = [
                each.values[key] for each in timed if id(each) not in follows or each is timed[0]
            ]
            for report in timed[1:]:
                if id(report) in follows and report.values[key] > 1.8 * statistics.median(usual):
                    report.values = {k: v for k, v in report.values.items() if k not in _SPEEDS}

    def _correct_last_speed(self) -> None:
        training = self._training()
        if not training or training[-1].validates_after_step:
            return
        steps = [0, *(report.step for report in training)]
        last = training[-1].values
        # The trainers divide a full window's steps by a short last window's time.
        window, rate = steps[-1] - steps[-2], last.get("iterations_per_second")
        if rate is None or "train_clip_ratio_total" in last:
            return
        if len(training) > 1 and window < steps[-2] - steps[-3]:
            last["iterations_per_second"] = rate * window / (steps[-2] - steps[-3])
        elif (
            len(training) == 1 and window == self.config.get("iters") and last.get("trained_tokens")
        ):
            by_tokens = window * last.get("tokens_per_second", math.inf) / last["trained_tokens"]
            last["iterations_per_second"] = by_tokens if rate > 1.05 * by_tokens else rate
