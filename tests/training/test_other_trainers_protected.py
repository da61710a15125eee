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

TIMETABLE = "--iters 8 --steps-per-report 2 --steps-per-eval 3 --val-batches 1 --batch-size 2"
# mlx-lm-lora makes its LoRA layers before it seeds MLX.
SEEDED = "import mlx.core as mx; mx.random.seed(0)\n"
# On its own, it sets Metal's wired limit whatever the machine.
WITHOUT_METAL = """
if not mx.metal.is_available():
    info = mx.device_info() | {"max_recommended_working_set_size": 2**33}
    mx.device_info, mx.set_wired_limit = lambda: info, lambda limit: 0
"""


def job(module, arguments, code=0, setup=""):
    setup = SEEDED + WITHOUT_METAL * (module == "mlx_lm_lora.train") + textwrap.dedent(setup)
    return Job(module, arguments, setup=setup, MLX_DISABLE_COMPILE="1").wait(code).output


def ours(*arguments, **options):
    return job("mlx_report.cli", arguments, **options)


def signal_at(step, number):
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


def lm_lora(mode, tiny):
    rows = [
        {"prompt": f"{animal}?", "chosen": sound, "rejected": "no", "answer": sound}
        for animal, sound in SOUNDS.items()
    ]
    Path("data").mkdir()
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("c.yaml").write_text("fuse: false\nlora_parameters: {rank: 2, scale: 9.0, dropout: 0.1}")
    flags = f"--train --train-mode {mode} -c c.yaml --save-every 4 --learning-rate 1e-3 {TIMETABLE}"
    data = tiny / "data" if mode == "sft" else "data"
    return "lm-lora", "mlx_lm_lora.train", "--adapter-path", [
        *("--model", tiny / "model", "--data", data, *flags.split()),
        *("--group-size", "2", "--max-completion-length", "4"),
    ]  # fmt: skip


@pytest.fixture(scope="module")
def pictures(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    model, data = make_vlm(folder / "model", tiny / "model"), make_pictures(folder / "data")
    flags = f"--steps-per-save 4 --learning-rate 1e-2 --lora-dropout 0.1 {TIMETABLE}"
    return (
        "vlm",
        "mlx_vlm.train",
        "--output-path",
        ["--model", model, "--data", data, *flags.split()],
    )


@pytest.fixture
def trainer(request, tiny):
    """Our command, the stock module, the flag for the folder, and the other flags."""
    is_vlm = request.param == "vlm"
    return request.getfixturevalue("pictures") if is_vlm else lm_lora(request.param, tiny)


@pytest.mark.parametrize("trainer", ["sft", "dpo", "orpo", "vlm"], indirect=True)
def test_ctrl_c_and_a_kill_resume_to_stocks_weights_on_one_curve(trainer):
    command, module, folder, flags = trainer
    job(module, [*flags, folder, "stock"])
    ours(command, *flags, folder, "whole")
    stopped = ours(command, *flags, folder, "out", setup=signal_at(2, 2), code=130)
    assert Path("out/adapters.safetensors").exists()
    again = shlex.split(stopped.partition("Resume with: ")[2].splitlines()[0])
    ours(*again[1:], setup=signal_at(6, 9), code=-9)
    assert "from step 4" in ours("resume", "out")

    for name in ("adapters.safetensors", "0000004_adapters.safetensors", "adapter_config.json"):
        theirs, mine = (Path(each, name) for each in ("stock", "out"))
        read = json.loads if name.endswith("json") else bytes
        assert read(mine.read_bytes()) == read(theirs.read_bytes())
    (whole,), (run,) = find_runs("whole"), find_runs("out")
    curves = readback.journal(whole), readback.journal(run)
    for key in ("train_loss", "val_loss", "trained_tokens"):
        assert curves[0][key] == curves[1][key]
    assert (run.status, (run.best.step, run.best.val_loss)) == (
        "finished",
        (whole.best.step, whole.best.val_loss),
    )
    assert same_weights("whole/best", "out/best")


@pytest.mark.parametrize("trainer", ["sft", "vlm"], indirect=True)
def test_an_early_stop_saves_the_last_weights_and_keeps_the_best(trainer):
    command, _, folder, flags = trainer
    flags = [*flags, folder, "out", "--iters", "99", "--monitor", "val_loss", "--mode", "max"]
    ours(command, *flags, "--early-stop", "1")
    (run,) = find_runs()
    assert (run.status, run.best.step) == ("stopped", run.series("val_loss")[0][-2])
    last, best = (mx.load(f"{each}/adapters.safetensors") for each in ("out", "out/best"))
    assert last.keys() == best.keys() and not all(mx.array_equal(last[k], best[k]) for k in last)


def test_mlx_vlm_loads_the_best_folder_and_gets_its_loss_from_the_pictures(pictures):
    from mlx_vlm import load
    from mlx_vlm.trainer import Trainer
    from mlx_vlm.trainer.vlm.config import SFTTrainConfig

    command, _, folder, flags = pictures
    ours(command, *flags, folder, "out", "--val-batches", "-1")
    rows = [json.loads(line) for line in (flags[3] / "valid.jsonl").read_text().splitlines()]
    model, processor = load(str(flags[1]), adapter_path="out/best")

    def loss(rows):
        settings = SFTTrainConfig(batch_size=2, val_batches=-1)
        return Trainer(model, settings, processing_class=processor).evaluate(rows)["val_loss"]

    assert loss(rows) == pytest.approx(find_runs()[0].best.val_loss, rel=1e-6)
    assert loss([row | {"images": rows[0]["images"]} for row in rows]) != loss(rows)


def test_mlx_vlms_own_time_limit_can_be_followed_by_our_resume(pictures):
    command, _, folder, flags = pictures
    ours(command, *flags, folder, "whole")
    ours(command, *flags, folder, "out", "--max-minutes", "1e-9")
    assert "from step 2" in ours(command, *flags, folder, "out", "--resume")
    assert same_weights("whole", "out") and len(find_runs("out")) == 1


def test_a_vlm_save_that_fails_with_room_on_the_disk_deletes_nothing(pictures):
    command, _, folder, flags = pictures
    ours(command, *flags, folder, "out")
    earlier_files = set(find_runs("out")[0].path.rglob("*.safetensors"))
    failing_save = """
        stock = mx.save_safetensors
        def save(file, arrays, metadata=None):
            if (metadata or {}).get("training_iteration") == "8":
                raise RuntimeError("[metal::malloc] Resource limit exceeded.")
            stock(file, arrays, metadata)
        mx.save_safetensors = save
    """
    output = ours(command, *flags, folder, "out", setup=failing_save)
    earlier, later = find_runs("out")
    assert "Resource limit exceeded" in output
    assert set(earlier.path.rglob("*.safetensors")) == earlier_files
    assert later.status == "finished"
    assert later.best.path is not None
    assert get_resume_checkpoint(later.path).name == "0000008"


def test_on_a_full_disk_checkpoints_make_way_for_a_vlm_save(pictures):
    command, module, folder, flags = pictures
    job(module, [*flags, folder, "stock"])
    size = Path("stock/adapters.safetensors").stat().st_size
    output = ours(command, *flags, folder, "out", setup=small_disk("out", 8 * size))
    assert "makes way" in output
    assert same_weights("stock", "out")


def test_grpo_resumes_on_one_curve_and_says_that_it_is_not_exact(tiny):
    command, _, _, flags = lm_lora("grpo", tiny)
    ours(command, *flags, setup=signal_at(2, 15), code=143)
    assert "not bit for bit" in ours(command, *flags, "--resume")
    (run,) = find_runs()
    assert (run.status, run.series("train_loss")[0].tolist()) == ("finished", [2, 4, 6, 8])


def test_a_monitor_that_the_trainer_does_not_report_is_refused_at_its_first_reports(tiny):
    launcher, _, _, flags = lm_lora("dpo", tiny)
    assert "val_accuracies" in ours(launcher, *flags, "--monitor", "val_bleu", code=2)
    assert find_runs()[0].summary.step == 2


@pytest.mark.parametrize("mode", ["dpo", "grpo"])
def test_a_preference_or_reward_run_is_scored_and_shipped(mode, tiny, cli):
    launcher, _, _, flags = lm_lora(mode, tiny)
    ours(launcher, *flags)
    rows = tiny / "data/test.jsonl"
    found = json.loads(cli("eval", "adapters", "--data", rows, "--no-mask-prompt", "--json"))
    assert json.loads(cli("ship", "adapters", "-o", "out", "--json"))["outcome"] == "unverified"
    nll, tokens, _ = one_at_a_time(tiny / "model", "out", rows).sum(axis=0)
    assert found["results"][1]["nll"] == pytest.approx(nll / tokens, rel=1e-4)
