"""The metrics that a fine-tune prints."""

import re
import time

import pytest

from mlx_report.training.lora.display import TrainingDisplay


@pytest.mark.parametrize("loss", [12.34, 0.5, 0.0001234, 1.234e-6])
def test_a_loss_keeps_its_digits_however_small(loss, capsys):
    with TrainingDisplay(10, 0, time.monotonic) as display:
        display.update_from_report({"train_loss": loss})
        report = {"val_loss": loss, "val_answer_loss": loss, "val_perplexity": 1.0}
        display.show_validation(1, report, loss, is_best=True)
        display.display(1)
    shown = re.findall(r"(?:loss|val|answer|best):? (\d[\d.e-]*)", "".join(capsys.readouterr()))
    assert list(map(float, shown)) == [loss] * 3


@pytest.mark.parametrize(
    ("validated", "printed"),
    [([0, 4, 9, 10], [0, 4, 10]), ([0, 4, 9], [0, 4, 9])],
    ids=["finished", "stopped before the last step"],
)
def test_the_validations_around_the_last_step_share_a_line(validated, printed, capsys):
    with TrainingDisplay(10, 0, time.monotonic) as display:
        for step in validated:
            report = {"val_loss": 1.0, "val_perplexity": 1.0}
            display.show_validation(step, report, 1.0, is_best=step == 9)
    output = capsys.readouterr().out
    assert list(map(int, re.findall(r"Step (\d+):", output))) == printed
    assert "best" in output.splitlines()[-1]
