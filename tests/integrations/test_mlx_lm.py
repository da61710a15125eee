"""The contract with mlx-lm."""

import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from tests.support.processes import Job, lora
from tests.support.tiny import same_weights

DIFFERENT = "import mlx_lm.tuner.trainer as t; del t.TrainingArgs"


def test_the_installed_mlx_lm_has_all_that_we_stand_on():
    from mlx_report.integrations.mlx_lm import hooks as stock

    assert stock.check_compatibility() is None


def test_every_flag_of_mlx_lm_is_taken():
    from mlx_lm.lora import build_parser

    from mlx_report.integrations.mlx_lm import settings

    assert {*build_parser()._option_string_actions} < {
        *settings.build_parser()._option_string_actions
    }


def test_every_patch_is_undone(tiny_args):
    from mlx_report.integrations.mlx_lm.hooks import lora, trainer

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


IMPORT = "from .tuner.trainer import TrainingArgs, TrainingCallback, evaluate, train\n"
WITH_MODULE = ("lora.py", IMPORT, IMPORT + "from .tuner import trainer\n")
CALL = "    train(\n        model=model,\n"
DOUBLED = "loss=lambda *a: (lambda ce, n: (ce * ce, n))(*trainer.default_loss(*a)),"
TRAINER = "tuner/trainer.py"
# Each is a list of (file, old text, new text), and whether the protections should survive it.
EDITS = {
    "called through its module": (
        [WITH_MODULE, ("lora.py", CALL, "    trainer.train(model,\n")],
        True,
    ),
    "a new keyword": ([WITH_MODULE, ("lora.py", CALL, CALL + DOUBLED)], True),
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


def with_edited_mlx_lm(edits):
    """Setup code that puts an edited copy in place of the installed mlx-lm."""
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


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_mlx_lm_gives_its_own_weights_and_is_reported(edit, tiny_args):
    edits, stays_protected = EDITS[edit]
    options = {"setup": with_edited_mlx_lm(edits), "MLX_DISABLE_COMPILE": "1"}
    arguments = [*tiny_args, "--iters", "10", "--test"]
    stock = Job("mlx_lm.lora", [*arguments, "--adapter-path", "stock"], **options).wait().output
    output = lora(*arguments, "--stock-validation", **options).output
    (run,) = find_runs()
    assert same_weights("stock", "adapters") and Path("adapters/adapter_config.json").exists()
    assert (run.status, run.series("train_loss")[0].tolist()) == ("finished", [5, 10])
    assert f"{run.series('val_loss')[1][1]:.3f}" in stock
    assert f"Test loss {run.series('test_loss')[1][0]:.3f}" in stock
    assert ("differs from the supported" not in output) == stays_protected
    assert Path("adapters/best").exists() == (run.best.path is not None) == stays_protected
