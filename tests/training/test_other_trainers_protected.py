"""Best weights, stops and resumes under the real mlx-lm-lora and mlx-vlm."""

import json
import shlex
import textwrap
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_report import find_runs, get_resume_checkpoint
from tests.support import readback
from tests.support.processes import Job, small_disk
from tests.support.tiny import SOUNDS, one_at_a_time, same_weights
from tests.support.tiny_vlm import make_pictures, make_vlm

pytestmark = pytest.mark.external

SCHEDULE_FLAGS = "--iters 8 --steps-per-report 2 --steps-per-eval 3 --val-batches 1 --batch-size 2"
# mlx-lm-lora makes its LoRA layers before it seeds MLX.
SEEDED = "import mlx.core as mx; mx.random.seed(0)\n"
# On its own, it sets Metal's wired limit whatever the machine.
WITHOUT_METAL = """
if not mx.metal.is_available():
    info = mx.device_info() | {"max_recommended_working_set_size": 2**33}
    mx.device_info, mx.set_wired_limit = lambda: info, lambda limit: 0
"""


def run_module(module, arguments, code=0, setup=""):
    """Run a module with a fixed seed, and return its output."""
    prelude = SEEDED
    if module == "mlx_lm_lora.train":
        prelude += WITHOUT_METAL
    setup = prelude + textwrap.dedent(setup)
    return Job(module, arguments, setup=setup, MLX_DISABLE_COMPILE="1").wait(code).output


def run_launcher(*arguments, **options):
    return run_module("mlx_report.cli", arguments, **options)


def signal_at(step, number):
    """Return setup code that sends a signal to the process after the report of a step."""
    return f"""
        import os
        from mlx_report import Reporter
        stock = Reporter.on_train_loss_report
        def report(self, info):
            stock(self, info)
            if info["iteration"] == {step}:
                os.kill(os.getpid(), {number})
        Reporter.on_train_loss_report = report
    """


def prepare_lm_lora(mode, tiny):
    """Write data and a config for mlx-lm-lora, and return what the `trainer` fixture does."""
    rows = [
        {"prompt": f"{animal}?", "chosen": sound, "rejected": "no", "answer": sound}
        for animal, sound in SOUNDS.items()
    ]
    Path("data").mkdir()
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("c.yaml").write_text("fuse: false\nlora_parameters: {rank: 2, scale: 9.0, dropout: 0.1}")
    flags = f"--train --train-mode {mode} -c c.yaml --save-every 4 --learning-rate 1e-3"
    flags += f" {SCHEDULE_FLAGS}"
    data = tiny / "data" if mode == "sft" else "data"
    return "lm-lora", "mlx_lm_lora.train", "--adapter-path", [
        *("--model", tiny / "model", "--data", data, *flags.split()),
        *("--group-size", "2", "--max-completion-length", "4"),
    ]  # fmt: skip


@pytest.fixture(scope="module")
def vlm_trainer(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    model = make_vlm(folder / "model", tiny / "model")
    data = make_pictures(folder / "data")
    flags = f"--steps-per-save 4 --learning-rate 1e-2 --lora-dropout 0.1 {SCHEDULE_FLAGS}"
    return (
        "vlm",
        "mlx_vlm.train",
        "--output-path",
        ["--model", model, "--data", data, *flags.split()],
    )


@pytest.fixture
def trainer(request, tiny):
    """Return our command, the trainer's own module, its output flag, and the other flags."""
    if request.param == "vlm":
        return request.getfixturevalue("vlm_trainer")
    return prepare_lm_lora(request.param, tiny)


@pytest.mark.parametrize("trainer", ["sft", "dpo", "orpo", "vlm"], indirect=True)
def test_resume_after_ctrl_c_and_a_kill_matches_the_plain_trainer(trainer):
    command, module, output_flag, flags = trainer
    run_module(module, [*flags, output_flag, "stock"])
    run_launcher(command, *flags, output_flag, "whole")
    stopped = run_launcher(command, *flags, output_flag, "out", setup=signal_at(2, 2), code=130)
    assert Path("out/adapters.safetensors").exists()
    resume_command = shlex.split(stopped.partition("Resume with: ")[2].splitlines()[0])
    run_launcher(*resume_command[1:], setup=signal_at(6, 9), code=-9)
    assert "from step 4" in run_launcher("resume", "out")

    for name in ("adapters.safetensors", "0000004_adapters.safetensors", "adapter_config.json"):
        expected_file, actual_file = (Path(output, name) for output in ("stock", "out"))
        read = json.loads if name.endswith("json") else bytes
        assert read(actual_file.read_bytes()) == read(expected_file.read_bytes())
    (uninterrupted,) = find_runs("whole")
    (run,) = find_runs("out")
    expected_curves = readback.journal(uninterrupted)
    curves = readback.journal(run)
    for key in ("train_loss", "val_loss", "trained_tokens"):
        assert curves[key] == expected_curves[key]
    assert run.status == "finished"
    assert run.best.step == uninterrupted.best.step
    assert run.best.val_loss == uninterrupted.best.val_loss
    assert same_weights("whole/best", "out/best")


@pytest.mark.parametrize("trainer", ["sft", "vlm"], indirect=True)
def test_an_early_stop_saves_the_last_weights_and_keeps_the_best(trainer):
    command, _, output_flag, flags = trainer
    flags = [*flags, output_flag, "out", "--iters", "99", "--monitor", "val_loss", "--mode", "max"]
    run_launcher(command, *flags, "--early-stop", "1")
    (run,) = find_runs()
    assert run.status == "stopped"
    assert run.best.step == run.series("val_loss")[0][-2]
    last, best = (mx.load(f"{output}/adapters.safetensors") for output in ("out", "out/best"))
    assert last.keys() == best.keys()
    assert not all(mx.array_equal(last[name], best[name]) for name in last)


def test_mlx_vlm_loads_the_best_folder_and_its_loss_depends_on_the_images(vlm_trainer):
    from mlx_vlm import load
    from mlx_vlm.trainer import Trainer
    from mlx_vlm.trainer.vlm.config import SFTTrainConfig

    command, _, output_flag, flags = vlm_trainer
    run_launcher(command, *flags, output_flag, "out", "--val-batches", "-1")
    rows = [json.loads(line) for line in (flags[3] / "valid.jsonl").read_text().splitlines()]
    model, processor = load(str(flags[1]), adapter_path="out/best")

    def loss(rows):
        settings = SFTTrainConfig(batch_size=2, val_batches=-1)
        return Trainer(model, settings, processing_class=processor).evaluate(rows)["val_loss"]

    assert loss(rows) == pytest.approx(find_runs()[0].best.val_loss, rel=1e-6)
    assert loss([row | {"images": rows[0]["images"]} for row in rows]) != loss(rows)


def test_mlx_vlms_own_time_limit_can_be_followed_by_our_resume(vlm_trainer):
    command, _, output_flag, flags = vlm_trainer
    run_launcher(command, *flags, output_flag, "whole")
    run_launcher(command, *flags, output_flag, "out", "--max-minutes", "1e-9")
    assert "from step 2" in run_launcher(command, *flags, output_flag, "out", "--resume")
    assert same_weights("whole", "out")
    assert len(find_runs("out")) == 1


def test_a_vlm_save_that_fails_with_room_on_the_disk_deletes_nothing(vlm_trainer):
    command, _, output_flag, flags = vlm_trainer
    run_launcher(command, *flags, output_flag, "out")
    earlier_files = set(find_runs("out")[0].path.rglob("*.safetensors"))
    failing_save = """
        stock = mx.save_safetensors
        def save(file, arrays, metadata=None):
            if (metadata or {}).get("training_iteration") == "8":
                raise RuntimeError("[metal::malloc] Resource limit exceeded.")
            stock(file, arrays, metadata)
        mx.save_safetensors = save
    """
    output = run_launcher(command, *flags, output_flag, "out", setup=failing_save)
    earlier, later = find_runs("out")
    assert "Resource limit exceeded" in output
    assert set(earlier.path.rglob("*.safetensors")) == earlier_files
    assert later.status == "finished"
    assert later.best.path is not None
    assert get_resume_checkpoint(later.path).name == "0000008"


def test_full_disk_deletes_checkpoints_so_that_a_vlm_save_succeeds(vlm_trainer):
    command, module, output_flag, flags = vlm_trainer
    run_module(module, [*flags, output_flag, "stock"])
    size = Path("stock/adapters.safetensors").stat().st_size
    output = run_launcher(command, *flags, output_flag, "out", setup=small_disk("out", 8 * size))
    assert "to make room" in output
    assert same_weights("stock", "out")


def test_grpo_resumes_the_same_run_and_warns_that_it_is_not_exact(tiny):
    command, _, _, flags = prepare_lm_lora("grpo", tiny)
    run_launcher(command, *flags, setup=signal_at(2, 15), code=143)
    assert "not bit-exact" in run_launcher(command, *flags, "--resume")
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.series("train_loss")[0].tolist() == [2, 4, 6, 8]


def test_a_monitor_that_the_trainer_does_not_report_is_refused_at_its_first_reports(tiny):
    launcher, _, _, flags = prepare_lm_lora("dpo", tiny)
    assert "val_accuracies" in run_launcher(launcher, *flags, "--monitor", "val_bleu", code=2)
    assert find_runs()[0].summary.step == 2


@pytest.mark.parametrize("mode", ["dpo", "grpo"])
def test_a_preference_or_reward_run_is_scored_and_shipped(mode, tiny, cli):
    launcher, _, _, flags = prepare_lm_lora(mode, tiny)
    run_launcher(launcher, *flags)
    rows = tiny / "data/test.jsonl"
    evaluation = json.loads(cli("eval", "adapters", "--data", rows, "--no-mask-prompt", "--json"))
    assert json.loads(cli("ship", "adapters", "-o", "out", "--json"))["outcome"] == "unverified"
    nll, tokens, _ = one_at_a_time(tiny / "model", "out", rows).sum(axis=0)
    assert evaluation["results"][1]["nll"] == pytest.approx(nll / tokens, rel=1e-4)
