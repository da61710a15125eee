"""Parse a console log, line by line, into runs.

No pattern is anchored at the start of a line, since people's logs have timestamps, indentation
and progress bars there.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from mlx_report.runs.importers.console.fields import (
    NUMBER,
    parse_grpo_block_line,
    parse_number,
    parse_report_line,
    parse_vlm_block_line,
)
from mlx_report.runs.importers.console.logged_run import LoggedEnding, LoggedReport, LoggedRun
from mlx_report.utils.limits import MAX_STEP
from mlx_report.utils.training_callback import Status

_MAX_PIECE_LENGTH = 2000  # characters of a line; a report is a tenth of that

_TERMINAL_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|[()][A-Z])"
)
_CHARACTER_FIXES = {
    0xA0: " ",
    0x202F: " ",
    0x2212: "-",
    0xFEFF: None,
    0x200B: None,
    0: None,
    0x1A: None,
}
_BEFORE_REPORT = re.compile(r"(?=Iter\s+\d{1,20}:)")
_ITER = re.compile(r"Iter\s+(\d{1,20}):\s*(.*)")
_VLM_BLOCK = re.compile(r"(?:Training|Validation) \(iteration (\d{1,20})\):")
_VLM_DICT = re.compile(rf"'Epoch': (\d{{1,9}}), 'Step': (\d{{1,9}}), 'Loss': '({NUMBER})'")
_TABLE_VAL = re.compile(rf"(?<![\w.,:])(\d{{1,15}})\s+val\s+({NUMBER})\s+({NUMBER})s")
_TABLE_TRAIN = re.compile(
    rf"(?<![\w.,:])(\d{{1,15}})\s+({NUMBER}) [^\s\d]{{1,3}}\s+(\d[\d,]{{0,20}})\s+({NUMBER})k"
)
_TEST = re.compile(rf"Test loss ({NUMBER}), Test ppl (\d{{1,30}}\.\d{{3}}|nan|inf)")
_LOOKS_LIKE_REPORT = re.compile(
    r"(?i:Iter\b.{0,30}\bloss\b)|(?:Train|Val|Test) loss\b|[▼▲]|\d\s+val\s+\d|'Loss':"
)
_START = re.compile(
    r"Loading pretrained model|Starting training|─ mlx_lm\.lora|iter\s+train_loss\s+tok/s"
    r"|Trainable parameters|#trainable params|\[INFO\] Calculated \d"
)
_SETTINGS = {
    r"(?:iters: |iterations: |Calculated |Training: .{0,200}\| \d+/)(\d{1,15})\b": "iters",
    r"batch · iters\s+\d+ · (\d[\d,]{0,15})": "iters",
    r"batch · iters\s+(\d{1,9})": "batch_size",
    r"(?:│\s+max seq\s+|longer than )(\d[\d,]{0,15})": "max_seq_length",
    r"│\s+model\s+(\S+)": "model",
    r"│\s+dataset\s+(\S+)": "data",
    r"Loading (?:fine-tuned weights|pretrained adapters) from (\S+)": "resume_adapter_file",
}
_SETTING_PATTERNS = {re.compile(pattern): name for pattern, name in _SETTINGS.items()}
_ENDINGS: dict[re.Pattern[str], Status] = {
    re.compile(r"Saved final .*"): "finished",
    re.compile(r"KeyboardInterrupt"): "interrupted",
    re.compile(r"Stopped (?:at usage cap|on request).*"): "stopped",
    re.compile(r"\[METAL\] .*|libc\+\+abi: terminating(?!.*METAL).*"): "crashed",
    re.compile(r"\b[A-Z]\w{1,40}Error: .*"): "failed",
}
_SAVE = re.compile(r"Saved (?:final )?(?:adapter )?weights|(?<!\w)save\s.*\.safetensors")
_SAVED_FILE = re.compile(r"(?: to | and |save\s+)(\S.{0,500}?\.(?:safetensors|npz))")
_BAR_TOTAL = re.compile(r"\| \d+/(\d{1,9}) \[")


@dataclass
class ParsedLog:
    """The runs in a log, and what could not be made part of one.

    Attributes:
        unreadable: The number and the text of each line that looked like a report, but was not.
        failures: The errors of commands that began, and ended before their first report.
    """

    runs: list[LoggedRun] = field(default_factory=list)
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def parse_log(text: str) -> ParsedLog:
    """Parse the console output of one or more training commands."""
    parser = _Parser()
    lines = re.split(r"\r*\n", _TERMINAL_ESCAPES.sub("", text).translate(_CHARACTER_FIXES))
    for number, line in enumerate(lines, 1):
        # A line can hold several things: a progress bar redraws itself, and a report follows it.
        pieces = [piece for part in line.split("\r") for piece in _BEFORE_REPORT.split(part)]
        for position, raw_piece in enumerate(pieces, 1):
            piece = raw_piece.strip()[:_MAX_PIECE_LENGTH]
            if piece:
                is_end_of_log = number == len(lines) and position == len(pieces)
                parser.feed(piece, number, cut_off=is_end_of_log)
    return parser.finish()


@dataclass
class _Block:
    """A report that spans several lines, while it is being read."""

    report: LoggedReport
    parse_line: Callable[[str], dict[str, float]]
    first_line: tuple[int, str]  # its number and its text


class _Parser:
    """Takes a log's lines in order, and begins a new run wherever training restarts."""

    def __init__(self) -> None:
        self._log = ParsedLog()
        self._run = LoggedRun()
        self._untested_run: LoggedRun | None = None  # the previous run, if it has had no test
        self._has_begun = False
        self._block: _Block | None = None
        self._progress_bar_total = 0
        self._epoch = 0
        self._epoch_start = 0

    def finish(self) -> ParsedLog:
        """End the last run, and return everything that was parsed."""
        self._close_block()
        self._start_next_run()
        return self._log

    def feed(self, line: str, number: int, *, cut_off: bool) -> None:
        """Parse the next line.

        Args:
            number: Its line number.
            cut_off: No newline follows it, so it may be truncated.
        """
        if self._extend_block(line, cut_off=cut_off):
            return
        if match := _ITER.match(line):
            self._close_block()
            step = int(match[1])
            is_readable = self._parse_iter_line(step, match[2], (number, line), cut_off=cut_off)
        elif match := _VLM_BLOCK.search(line):
            self._close_block()
            report = LoggedReport(int(match[1]), {}, validates_after_step=True)
            self._block = _Block(report, parse_vlm_block_line, (number, line))
            is_readable = True
        else:
            is_readable = self._parse_other_report(line) or not _LOOKS_LIKE_REPORT.search(line)
            self._parse_run_details(line)
        if not is_readable:
            self._log.unreadable.append((number, line))

    def _extend_block(self, line: str, *, cut_off: bool) -> bool:
        """Add a line's numbers to the open block, and return whether it had any."""
        if self._block is None:
            return False
        values = self._block.parse_line(line)
        if not values:
            return False
        if cut_off and line[-1].isdecimal():
            values.popitem()
        self._block.report.values.update(values)
        return True

    def _parse_iter_line(
        self, step: int, rest: str, numbered_line: tuple[int, str], *, cut_off: bool
    ) -> bool:
        """Parse the `rest` of a line after `Iter N:`, and return whether it was readable."""
        if not rest:
            self._block = _Block(LoggedReport(step, {}), parse_grpo_block_line, numbered_line)
            return True
        if rest.startswith("Saved"):
            self._parse_saved_files(rest, step)
            return True
        values, is_readable = parse_report_line(rest, cut_off=cut_off)
        return self._add_report(LoggedReport(step, values)) and is_readable

    def _parse_other_report(self, line: str) -> bool:
        """Parse a table row, an early mlx-vlm report or a test. Return whether it was one."""
        if match := _TABLE_VAL.search(line):
            values = {"val_loss": float(match[2]), "val_time": float(match[3])}
            return self._add_report(LoggedReport(int(match[1]), values))
        if match := _TABLE_TRAIN.search(line):
            values = {
                "train_loss": float(match[2]),
                "tokens_per_second": parse_number(match[3]),
                "trained_tokens": round(float(match[4]) * 1000, 0),
            }
            return self._add_report(LoggedReport(int(match[1]), values))
        if match := _VLM_DICT.search(line):
            return self._add_epoch_report(int(match[1]), int(match[2]), float(match[3]))
        if match := _TEST.search(line):
            self._add_test(loss=float(match[1]), perplexity=float(match[2]))
            return True
        return False

    def _add_test(self, *, loss: float, perplexity: float) -> None:
        """Give a test result to the training before it, even if that was another command."""
        self._close_block()
        if self._run.test:
            self._start_next_run()
        run = self._run
        if not run.reports and self._untested_run is not None:
            run = self._untested_run
        self._untested_run = None
        run.test = {"test_loss": loss, "test_perplexity": perplexity}

    def _add_epoch_report(self, epoch: int, step: int, loss: float) -> bool:
        """Add a report of early mlx-vlm, which counts steps within an epoch.

        Only its progress bar shows the length of an epoch.
        """
        if epoch < self._epoch or not self._run.reports:
            self._epoch_start = 0
        elif epoch > self._epoch:
            next_start = self._epoch_start + self._progress_bar_total
            self._epoch_start = max(next_start, self._run.reports[-1].step + 1)
        self._epoch = epoch
        report = LoggedReport(self._epoch_start + step, {"train_loss": loss, "epoch": epoch})
        return self._add_report(report)

    def _parse_run_details(self, line: str) -> None:
        """Record what a line says about a run's start, settings, saved weights or end."""
        if _START.search(line):
            self._close_block()
            if self._run.has_reports or self._run.ending:
                self._start_next_run()
            self._has_begun = True
        if match := _BAR_TOTAL.search(line):
            self._progress_bar_total = int(match[1])
        self._parse_settings(line)
        if _SAVE.search(line) and self._run.reports:
            self._parse_saved_files(line, self._run.reports[-1].step)
        if "Some sequences are longer" in line:
            counts = self._run.counts
            counts["truncated_batches"] = counts.get("truncated_batches", 0) + 1
        self._parse_ending(line)

    def _parse_settings(self, line: str) -> None:
        """Record the settings in a line. The first value of each one is kept."""
        for pattern, name in _SETTING_PATTERNS.items():
            if match := pattern.search(line):
                is_count = re.fullmatch(r"\d[\d,]{0,15}", match[1])
                self._run.config.setdefault(name, parse_number(match[1]) if is_count else match[1])

    def _parse_ending(self, line: str) -> None:
        """Record a line that ends the run. The first one counts, unless a final save follows."""
        for pattern, status in _ENDINGS.items():
            if match := pattern.search(line):
                self._close_block()
                if self._run.ending is None or status == "finished":
                    reason = None if status in ("finished", "interrupted") else match[0][:300]
                    self._run.ending = LoggedEnding(status, reason)

    def _parse_saved_files(self, line: str, step: int) -> None:
        """Record the weights files in a line, at the step in their name or else at `step`."""
        for path in _SAVED_FILE.findall(line):
            numbered = re.search(r"(?:^|/)(\d+)_[^/]*$", path)
            self._run.saved[path] = int(numbered[1][:15]) if numbered else step

    def _close_block(self) -> None:
        """Add the open block, if any, as a report."""
        block = self._block
        self._block = None
        if block is not None and not self._add_report(block.report):
            self._log.unreadable.append(block.first_line)

    def _add_report(self, report: LoggedReport) -> bool:
        """Add a report, in a new run if the steps have restarted. Return whether it is valid."""
        has_loss = "train_loss" in report.values or "val_loss" in report.values
        if report.step > MAX_STEP or not has_loss:
            return False
        recent = self._run.reports[-2:]
        if any(repr(report) == repr(earlier) for earlier in recent):  # A terminal redrew it.
            return True
        has_restarted = any(
            report.step < earlier.step
            or (report.step == earlier.step and report.is_validation == earlier.is_validation)
            for earlier in recent
        )
        if has_restarted or self._run.test:
            self._start_next_run()
        self._run.ending = None  # An error that training outlived did not end it.
        self._run.reports.append(report)
        return True

    def _start_next_run(self) -> None:
        """File the current run as a run or as a failure, and begin an empty one."""
        run = self._run
        self._run = LoggedRun()
        if run.has_reports or run.ran_out_of_memory:
            self._log.runs.append(run)
        elif self._has_begun and run.ending and run.ending.reason:
            self._log.failures.append(run.ending.reason)
        self._untested_run = run if run.reports and not run.test else None
        self._has_begun = False
