import io
import math
import re
import sys

import mlx.core as mx
import pytest

from mlx_report import AverageMeter, ProgressMeter, Reporter, find_runs


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


class Accuracy:
    def update(self, value):
        self.value = value

    def compute(self):
        return {"top1": self.value, "top5": mx.array(1.0)}

    def reset(self):
        self.value = 0


@pytest.fixture(autouse=True)
def _enable_live_bars(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def test_a_mapping_as_the_third_argument_adds_meters():
    progress = ProgressMeter(9, [AverageMeter("loss", ":.1f")], {"acc": Accuracy()})
    progress.update(loss=2, acc=0.5)
    assert progress.display(9) == "[9/9] loss: 2.0 (2.0) | acc/top1: 0.5 | acc/top5: 1 | eta 0s"


def test_extra_meters_can_be_combined_with_a_prefix(capsys):
    loss = AverageMeter("loss")
    loss.update(2)
    ProgressMeter(5, [], {"more": loss}, prefix="Epoch 1 ").display(1)
    assert "Epoch 1 [1/5] more: 2" in capsys.readouterr().out


def test_display_prints_logs_and_resets_the_meters(capsys):
    clock = iter([0, 24]).__next__
    with Reporter() as reporter:
        meters = [AverageMeter("loss", ":.2f"), AverageMeter("unused")]
        progress = ProgressMeter(500, meters, "Train", reporter=reporter, clock=clock)
        progress.register("acc", Accuracy(), fmt=".0%", reset_after_display=True)
        progress.update(loss=(mx.array(0.5), 4), acc=0.25)
        line = progress.display(12)
    assert line == "Train[ 12/500] loss: 0.50 (0.50) | acc/top1: 25% | acc/top5: 100% | eta 16m 16s"
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\d [\d:]{{8}} {re.escape(line)}\n", capsys.readouterr().out
    )
    (record,) = (record for record in find_runs()[0].records() if record.axis == "iteration")
    assert record.step == 12
    assert record.values == {"loss": 0.5, "acc/top1": 0.25, "acc/top5": 1}
    assert progress["acc"].value == 0
    assert progress["loss"].count == 4


def test_the_eta_does_not_grow_between_two_reports_of_the_step():
    now = 0
    progress = ProgressMeter(20, clock=lambda: now)
    now = 30
    assert progress.display(10) == "[10/20] eta 30s"
    now = 55
    assert progress.display(10) == "[10/20] eta 30s"


def test_a_real_nan_is_shown_and_an_unknown_total_has_no_eta():
    progress = ProgressMeter(meters={"loss": AverageMeter()}, formats={"loss": ".1f"})
    progress.update({"loss": math.nan})
    assert progress.display(3) == "[3] loss: nan"


def test_other_ranks_reset_without_printing(capsys):
    progress = ProgressMeter(5, [AverageMeter("x")], ranks=[1], reset_after_display=["x"])
    progress.update(x=1)
    progress.display(1)
    assert capsys.readouterr().out == ""
    assert progress["x"].count == 0


@pytest.mark.parametrize("total", [10, None])
def test_a_terminal_gets_a_live_bar_and_names_are_not_read_as_markup(total):
    screen = FakeTerminal()
    with ProgressMeter(total, [AverageMeter("[red]x")], file=screen) as progress:
        for step in (1, 2):
            progress.update({"[red]x": step})
            progress.display(step)
    assert "\x1b[2K" in screen.getvalue()  # It erases a line to redraw it.
    assert "[red]x: 2.000000" in screen.getvalue()


def test_two_bars_can_share_a_terminal():
    screen = FakeTerminal()
    with (
        ProgressMeter(9, prefix="a", file=screen) as a,
        ProgressMeter(9, prefix="b", file=screen) as b,
    ):
        for step, progress in enumerate((a, b, a)):
            progress.display(step)
    assert re.search(r"a\[0/9\].*b\[1/9\].*a\[2/9\]", screen.getvalue(), re.DOTALL)


@pytest.mark.parametrize("reason", ["NO_COLOR", "Jupyter"])
def test_plain_lines_replace_the_bar_with_no_color_or_in_jupyter(reason, monkeypatch):
    if reason == "Jupyter":
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    else:
        monkeypatch.setenv("NO_COLOR", "1")
    screen = FakeTerminal()
    ProgressMeter(2, file=screen).display(2)
    assert screen.getvalue()[20:] == "[2/2] eta 0s\n"


def test_an_unknown_meter_name_raises_an_error_that_lists_the_known_names():
    with pytest.raises(KeyError, match=r"'los'.*\['loss'\]"):
        ProgressMeter(1, [AverageMeter("loss")]).update(los=1)


@pytest.mark.parametrize("directly", [True, False])
def test_a_validation_is_reported_once_even_if_it_equals_the_last(directly):
    meters = {"loss": AverageMeter(), "bleu": AverageMeter(), "val": Accuracy()}
    meters["val"].reset()
    with Reporter(log_dir="out") as reporter:
        progress = ProgressMeter(9, meters, reporter=reporter)
        for step in range(1, 10):
            progress.update(loss=1)
            if step % 3 == 0 and directly:
                meters["bleu"].update(2)
                meters["val"].update(step)
            elif step % 3 == 0:
                progress.update(bleu=2, val=0)
            assert ("bleu" in progress.display(step)) == (step >= 3)
    (run,) = find_runs()
    steps = {key: run.series(key)[0].tolist() for key in ("loss", "bleu", "val/top1")}
    assert steps == {"loss": [*range(1, 10)], "bleu": [3, 6, 9], "val/top1": [1, 3, 6, 9]}
