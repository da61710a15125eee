"""Our hooks fit the installed mlx-lm, and fall back safely if its internals change."""

import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.integrations.mlx_lm.compatibility import SUPPORTED_VERSION
from tests.support.processes import Job, lora
from tests.support.tiny import same_weights

PIP_REQUIREMENT = f"mlx-lm=={SUPPORTED_VERSION}"
REMOVE_TRAINING_ARGS = "import mlx_lm.tuner.trainer as t; del t.TrainingArgs"


def test_every_mlx_lm_flag_is_accepted():
    from mlx_lm.lora import build_parser

    from mlx_report.integrations.mlx_lm import settings

    mlx_lm_flags = set(build_parser()._option_string_actions)
    our_flags = set(settings.build_parser()._option_string_actions)
    assert mlx_lm_flags < our_flags


def test_every_patch_is_undone(tiny_args):
    from mlx_report.integrations.mlx_lm.hooks import lora, trainer

    def snapshot():
        return dict(vars(lora)), dict(vars(trainer)), signal.getsignal(signal.SIGTERM)

    before = snapshot()
    assert main(["lora", *tiny_args, "--iters", "2", "--test"]) == 0
    assert snapshot() == before


def test_incompatible_mlx_lm_still_reports(tiny_args):
    output = lora(*tiny_args, "--iters", "6", "--test", setup=REMOVE_TRAINING_ARGS).output
    (run,) = find_runs()
    assert "best weights, atomic saves, clean stops, --resume and samples are unavailable" in output
    assert run.status == "finished"
    assert run.series("train_loss")[0].tolist() == [5, 6]
    assert run.series("test_loss")[0].tolist() == [6]
    refused = lora(*tiny_args, "--early-stop", "2", setup=REMOVE_TRAINING_ARGS, code=2).output
    assert "--early-stop is unavailable" in refused
    assert PIP_REQUIREMENT in refused
    assert PIP_REQUIREMENT in output


IMPORT = "from .tuner.trainer import TrainingArgs, TrainingCallback, evaluate, train\n"
IMPORT_TRAINER_MODULE = ("lora.py", IMPORT, IMPORT + "from .tuner import trainer\n")
CALL = "    train(\n        model=model,\n"
SQUARED_LOSS = "loss=lambda *a: (lambda ce, n: (ce * ce, n))(*trainer.default_loss(*a)),"
TRAINER = "tuner/trainer.py"
# Each is a list of (file, old text, new text), and whether the protections should survive it.
EDITS = {
    "called through its module": (
        [IMPORT_TRAINER_MODULE, ("lora.py", CALL, "    trainer.train(model,\n")],
        True,
    ),
    "a new keyword": ([IMPORT_TRAINER_MODULE, ("lora.py", CALL, CALL + SQUARED_LOSS)], True),
    "bound at import": (
        [("lora.py", IMPORT, IMPORT + "FIT = [train]\n"), ("lora.py", CALL, "    FIT[0](model,\n")],
        False,
    ),
    "batches asked for in a new way": (
        [(TRAINER, "                loop=True,\n", "                loop=True, seed=7,\n")],
        False,
    ),
    "a renamed report key": ([(TRAINER, '"trained_tokens": ', '"tokens": ')], False),
    "reports only now and then": (
        [(TRAINER, "it % args.steps_per_report == 0", "it % 5 == 0")],
        False,
    ),
}


def make_edited_mlx_lm(edits):
    """Make an edited copy of mlx-lm, and return setup code that imports it instead."""
    copy = shutil.copytree(Path(find_spec("mlx_lm").origin).parent, Path("edited/mlx_lm"))
    for file, old, new in edits:
        text = (copy / file).read_text()
        assert text.count(old) == 1
        (copy / file).write_text(text.replace(old, new))
    return f"""
        import sys
        sys.path.insert(0, {str(copy.parent.resolve())!r})
        for name in [name for name in sys.modules if name.startswith(("mlx_lm", "mlx_report"))]:
            del sys.modules[name]
    """


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_edited_mlx_lm_trains_the_same_weights_and_is_reported(edit, tiny_args):
    edits, stays_protected = EDITS[edit]
    options = {"setup": make_edited_mlx_lm(edits), "MLX_DISABLE_COMPILE": "1"}
    arguments = [*tiny_args, "--iters", "10", "--test"]
    plain_job = Job("mlx_lm.lora", [*arguments, "--adapter-path", "stock"], **options)
    plain_output = plain_job.wait().output
    output = lora(*arguments, "--stock-validation", **options).output
    (run,) = find_runs()
    assert same_weights("stock", "adapters")
    assert Path("adapters/adapter_config.json").exists()
    assert run.status == "finished"
    assert run.series("train_loss")[0].tolist() == [5, 10]
    assert f"{run.series('val_loss')[1][1]:.3f}" in plain_output
    assert f"Test loss {run.series('test_loss')[1][0]:.3f}" in plain_output
    assert ("differs from the supported" not in output) == stays_protected
    assert Path("adapters/best").exists() == stays_protected
    assert (run.best.path is not None) == stays_protected
