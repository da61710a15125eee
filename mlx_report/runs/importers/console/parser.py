"""A console log, line by line, into runs.

No pattern is anchored at the start of a line, since people's logs have timestamps, indentation
and progress bars there.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from mlx_report.runs.importers.console.fields import (
    NUMBER,
    read_assignments,
    read_block_line,
    read_line,
    to_value,
)
from mlx_report.runs.importers.console.logged_run import LoggedReport, LoggedRun
from mlx_report.utils.limits import MAX_STEP
from mlx_report.utils.training_callback import Status

_MAX_PIECE = 2000  # of a line; a report is a tenth of that

_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|[()][A-Z])"
)
_SPACING = {0xA0: " ", 0x202F: " ", 0x2212: "-", 0xFEFF: None, 0x200B: None, 0: None, 0x1A: None}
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
    """The runs of a log, and the lines that looked like reports and were not.

    `failures` are the errors of commands that began, and ended before any report.
    """

    runs: list[LoggedRun] = field(default_factory=list)
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # line number, text
    failures: list[str] = field(default_factory=list)


def parse_log(text: str) -> ParsedLog:
    parser = _Parser()
    lines = re.split(r"\r*\n", _ESCAPES.sub("", text).translate(_SPACING))
    for number, line in enumerate(lines, 1):
        pieces = [piece for part in line.split("\r") for piece in _BEFORE_REPORT.split(part)]
        for index, piece in enumerate(pieces, 1):
            if piece := piece.strip()[:_MAX_PIECE]:
                parser.feed(piece, number, cut_off=(number, index) == (len(lines), len(pieces)))
    return parser.finish()


@dataclass
class _Block:
    """A report that spans lines."""

    report: LoggedReport
    read: Callable[[str], dict[str, float]]
    head: tuple[int, str]


class _Parser:
    """Takes a log's lines in order, and begins a new run wherever one restarts."""

    def __init__(self) -> None:
        self._log = ParsedLog()
        self._run = LoggedRun()
        self._untested: LoggedRun | None = None  # the last command, if it trained and no more
        self._has_begun = False
        self._block: _Block | None = None
        self._bar_total = 0
        self._epoch = self._epoch_start = 0

    def finish(self) -> ParsedLog:
        self._close_block()
        self._next_run()
        return self._log

    def feed(self, line: str, number: int, *, cut_off: bool) -> None:
        if self._block and (values := self._block.read(line)):
            if cut_off and line[-1].isdecimal():
                values.popitem()
            self._block.report.values.update(values)
            return
        if match := _ITER.match(line):
            self._close_block()
            readable = self._iter_line(int(match[1]), match[2], (number, line), cut_off=cut_off)
        elif match := _VLM_BLOCK.search(line):
            self._close_block()
            report = LoggedReport(int(match[1]), {}, validates_after_step=True)
            self._block, readable = _Block(report, read_assignments, (number, line)), True
        else:
            readable = self._other_report(line) or not _LOOKS_LIKE_REPORT.search(line)
            self._note(line)
        if not readable:
            self._log.unreadable.append((number, line))

    def _iter_line(self, step: int, rest: str, head: tuple[int, str], *, cut_off: bool) -> bool:
        if not rest:
            self._block = _Block(LoggedReport(step, {}), read_block_line, head)
            return True
        if rest.startswith("Saved"):
            self._note_saves(rest, step)
            return True
        values, whole = read_line(rest, cut_off=cut_off)
        return self._add(LoggedReport(step, values)) and whole

    def _other_report(self, line: str) -> bool:
        if match := _TABLE_VAL.search(line):
            values = {"val_loss": float(match[2]), "val_time": float(match[3])}
            return self._add(LoggedReport(int(match[1]), values))
        if match := _TABLE_TRAIN.search(line):
            values = {
                "train_loss": float(match[2]),
                "tokens_per_second": to_value(match[3]),
                "trained_tokens": round(float(match[4]) * 1000, 0),
            }
            return self._add(LoggedReport(int(match[1]), values))
        if match := _VLM_DICT.search(line):
            return self._epoch_report(int(match[1]), int(match[2]), float(match[3]))
        if match := _TEST.search(line):
            self._close_block()
            if self._run.test:
                self._next_run()
            # A test that follows a training, even by a command of its own, is of those weights.
            tested = self._run if self._run.reports else self._untested or self._run
            self._untested = None
            tested.test = {"test_loss": float(match[1]), "test_perplexity": float(match[2])}
            return True
        return False

    def _epoch_report(self, epoch: int, step: int, loss: float) -> bool:
        """Early mlx-vlm counts steps within an epoch, whose length only its bar shows."""
        if epoch < self._epoch or not self._run.reports:
            self._epoch_start = 0
        elif epoch > self._epoch:
            self._epoch_start = max(
                self._epoch_start + self._bar_total, self._run.reports[-1].step + 1
            )
        self._epoch = epoch
        return self._add(
            LoggedReport(self._epoch_start + step, {"train_loss": loss, "epoch": epoch})
        )

    def _note(self, line: str) -> None:
        """What a line says about the run, apart from reports."""
        if _START.search(line):
            self._close_block()
            if self._run.has_reports or self._run.ending:
                self._next_run()
            self._has_begun = True
        if match := _BAR_TOTAL.search(line):
            self._bar_total = int(match[1])
        for pattern, name in _SETTING_PATTERNS.items():
            if match := pattern.search(line):
                is_count = re.fullmatch(r"\d[\d,]{0,15}", match[1])
                self._run.config.setdefault(name, to_value(match[1]) if is_count else match[1])
        if _SAVE.search(line) and self._run.reports:
            self._note_saves(line, self._run.reports[-1].step)
        if "Some sequences are longer" in line:
            self._run.facts["truncated_batches"] = self._run.facts.get("truncated_batches", 0) + 1
        for pattern, status in _ENDINGS.items():
            if match := pattern.search(line):
                self._close_block()
                if self._run.ending is None or status == "finished":
                    reason = None if status in ("finished", "interrupted") else match[0][:300]
                    self._run.ending = (status, reason)

    def _note_saves(self, line: str, step: int) -> None:
        for path in _SAVED_FILE.findall(line):
            numbered = re.search(r"(?:^|/)(\d+)_[^/]*$", path)
            self._run.saved[path] = int(numbered[1][:15]) if numbered else step

    def _close_block(self) -> None:
        block, self._block = self._block, None
        if block is not None and not self._add(block.report):
            self._log.unreadable.append(block.head)

    def _add(self, report: LoggedReport) -> bool:
        if report.step > MAX_STEP or not {"train_loss", "val_loss"} & report.values.keys():
            return False
        recent = self._run.reports[-2:]
        if any(repr(report) == repr(earlier) for earlier in recent):  # A terminal redrew it.
            return True
        restarted = any(
            report.step < earlier.step
            or (report.step == earlier.step and report.is_validation == earlier.is_validation)
            for earlier in recent
        )
        if restarted or self._run.test:
            self._next_run()
        self._run.ending = None  # An error that training outlived did not end it.
        self._run.reports.append(report)
        return True

    def _next_run(self) -> None:
        run, self._run = self._run, LoggedRun()
        if run.has_reports or run.ran_out_of_memory:
            self._log.runs.append(run)
        elif self._has_begun and run.ending and run.ending[1]:
            self._log.failures.append(run.ending[1])
        self._untested = run if run.reports and not run.test else None
        self._has_begun = False
