"""The contract with mlx-lm."""

import argparse
import signal

from mlx_report import find_runs
from mlx_report.cli import main
from tests.support.processes import lora

DIFFERENT = "import mlx_lm.tuner.trainer as t; del t.TrainingArgs"


def test_the_installed_mlx_lm_has_all_that_we_stand_on():
    from mlx_report.launchers.lora import insides

    assert insides.missing() == []


def test_every_flag_of_mlx_lm_is_taken(tiny_args, monkeypatch):
    from mlx_report.launchers.lora import insides, settings

    parser = insides.build_parser()
    stock = set(parser._option_string_actions)
    monkeypatch.setattr(insides, "build_parser", lambda: parser)
    assert isinstance(settings.parse(tiny_args), argparse.Namespace)
    assert stock < set(parser._option_string_actions)


def test_every_patch_is_undone(tiny_args):
    from mlx_report.launchers.lora.insides import lora, trainer

    def snapshot():
        return dict(vars(lora)), dict(vars(trainer)), signal.getsignal(signal.SIGTERM)

    before = snapshot()
    assert main(["lora", *tiny_args, "--iters", "2", "--test"]) == 0
    assert snapshot() == before


def test_an_mlx_lm_with_other_insides_still_reports(tiny_args):
    output = lora(*tiny_args, "--iters", "6", "--test", setup=DIFFERENT).output
    (run,) = find_runs()
    assert "best weights, atomic saves, clean stops, --resume and samples are unavailable" in output
    assert (run.status, run.series("train_loss")[0].tolist()) == ("finished", [5, 6])
    assert run.series("test_loss")[0].tolist() == [6]
    refused = lora(*tiny_args, "--early-stop", "2", setup=DIFFERENT, code=2).output
    assert "--early-stop is unavailable" in refused
