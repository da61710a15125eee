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
    assert list(map(float, shown)) == [loss] * 7
