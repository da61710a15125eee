"""`ProgressMeter.track`."""

import io
import re

import mlx.core as mx
import pytest

from mlx_report import ProgressMeter, Reporter, find_runs
from mlx_report.utils.arrays import to_number


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def _enable_live_bars(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")


def read_lines(pipe):
    return [line[20:] for line in pipe.getvalue().splitlines()]


def read_screen(terminal):
    """Return the lines that are left on a terminal after all the redrawing."""
    lines = [""]
    for part in re.split(r"(\x1b\[[\d;?]*[a-zA-Z]|\n)", terminal.getvalue().replace("\r", "")):
        if part == "\n":
            lines.append("")
        elif part == "\x1b[1A":
            lines.pop()
        elif part == "\x1b[2K":
            lines[-1] = ""
        elif not part.startswith("\x1b"):
            lines[-1] += part
    return [" ".join(re.sub("[━╸╺]", "", line).split()) for line in lines if line.strip()]


def test_a_pipe_gets_labelled_values_and_a_rate_without_the_first_item():
    pipe = io.StringIO()
    clock = Clock()
    progress = ProgressMeter.track([1, 2, 6], "Train", file=pipe, clock=clock)
    for loss in progress:
        clock.now += 9.6 if loss == 1 else 0.5
        progress.update(loss=mx.array(loss), phase="warm")
    assert read_lines(pipe) == [
        "Train [2/3] loss: 1 | phase: warm | 2.0 it/s | eta 0s",
        "Train [3/3] loss: 6 (mean 3) | phase: warm | 2.0 it/s | elapsed 11s",
    ]
    assert progress["loss"].average == 3


@pytest.mark.parametrize(
    ("items", "total", "head"),
    [(iter("abc"), None, "[3]"), (iter("abc"), 3, "[3/3]"), ("abc", None, "[3/3]")],
)
def test_every_item_is_yielded_with_or_without_a_length(items, total, head):
    pipe = io.StringIO()
    assert list(ProgressMeter.track(items, total=total, file=pipe)) == ["a", "b", "c"]
    assert read_lines(pipe)[0].startswith(head)


@pytest.mark.parametrize("count", [0, 1001])
def test_an_empty_or_very_fast_loop_ends_with_its_exact_count(count):
    terminal = Terminal()
    assert sum(1 for _ in ProgressMeter.track(range(count), file=terminal)) == count
    assert read_screen(terminal)[0].startswith(f"[{count}/{count}]")


def test_a_break_or_an_exception_ends_the_bar():
    terminal = Terminal()
    progress = ProgressMeter.track(range(9), "a", file=terminal)
    for item in progress:
        if item == 4:
            break
    with pytest.raises(ZeroDivisionError):
        [1 / (2 - item) for item in ProgressMeter.track(range(9), "b", file=terminal)]
    assert [line[:7] for line in read_screen(terminal)] == ["a [4/9]", "b [2/9]"]


@pytest.mark.parametrize(("leave", "left"), [(True, ["inner [3/3]"] * 2), (False, [])])
def test_nested_bars_are_shown_together(leave, left):
    terminal = Terminal()
    clock = Clock()
    for _ in ProgressMeter.track(range(2), "outer", file=terminal, clock=clock):
        for _ in ProgressMeter.track(range(3), "inner", leave=leave, file=terminal, clock=clock):
            clock.now += 1
            during = read_screen(terminal)
    assert [line[:11] for line in during[-2:]] == ["outer [1/2]", "inner [2/3]"]
    assert [line[:11] for line in read_screen(terminal)] == [*left, "outer [2/2]"]


def test_a_redraw_does_not_read_the_array_of_the_latest_step(monkeypatch):
    read = []

    def record_read(value):
        if isinstance(value, mx.array):
            read.append(value.item())
        return to_number(value)

    monkeypatch.setattr("mlx_report.loop.meters.to_number", record_read)
    clock = Clock()
    progress = ProgressMeter.track(range(5), file=Terminal(), clock=clock)
    for step in progress:
        assert read == list(range(step - 1))
        progress.update(loss=mx.array(step))
        clock.now += 0.5
    assert read == list(range(5))


def test_only_display_logs_and_resets():
    clock = Clock()
    terminal = Terminal()
    options = {"reset_after_display": ["loss"], "formats": {"loss": ".2f"}, "clock": clock}
    with Reporter() as reporter:
        progress = ProgressMeter.track(range(1, 6), reporter=reporter, file=terminal, **options)
        for step in progress:
            progress.update(loss=step)
            clock.now += 1
            if step % 2 == 0:
                progress.display(100 + step)
    steps, values = find_runs()[0].series("loss")
    assert steps.tolist() == [102, 104]
    assert values.tolist() == [1.5, 3.5]
    assert read_screen(terminal) == ["[5/5] 1.0 it/s | elapsed 5s", "loss: 5.00"]


def test_other_ranks_print_nothing():
    terminal = Terminal()
    assert list(ProgressMeter.track("ab", ranks=[1], file=terminal)) == ["a", "b"]
    assert terminal.getvalue() == ""
