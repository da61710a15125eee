"""The real mlx-lm-lora and mlx-vlm, on tiny models."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.views.groups import group_keys
from tests.support import readback
from tests.support.processes import Job

PREFERENCE = {"prompt": "cat?", "chosen": "meow", "rejected": "woof woof"}
ROWS = {
    "sft": {
        "messages": [{"role": "user", "content": "cat?"}, {"role": "assistant", "content": "meow"}]
    },
    "dpo": PREFERENCE,
    "orpo": PREFERENCE,
    "grpo": {"prompt": "cat?", "answer": "meow", "system": "Say it."},
}
TIMETABLE = [
    "--iters",
    "5",
    "--steps-per-report",
    "2",
    "--steps-per-eval",
    "4",
    "--val-batches",
    "1",
]


def write_data(row):
    Path("data").mkdir()
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    return ["--data", "data"]


def launcher(*arguments, code=0):
    job = Job("mlx_report.cli", arguments, MLX_DISABLE_COMPILE="1")
    return job.wait(code).output


def assert_its_log_imports_alike(run, output):
    Path("console.log").write_text(output)
    assert main(["import", "console.log", "--log-dir", "imported"]) == 0
    (imported,) = find_runs("imported")
    shortened = {key for key in imported.keys() if re.search("accuracy_|int_|format_|xml_", key)}
    for key in {*imported.keys()} - shortened - {"iterations_per_second", "tokens_per_second"}:
        assert imported.series(key)[0].tolist() == run.series(key)[0].tolist(), key
        assert imported.series(key)[1] == pytest.approx(run.series(key)[1], rel=1e-3, abs=0.06), key
    assert {"train_loss", "val_loss"} < {*imported.keys()}


@pytest.mark.parametrize("mode", ROWS)
def test_lm_lora(mode, tiny):
    trackers = "tensorboard,wandb,swanlab" if mode == "grpo" else "none"  # It has the most keys.
    output = launcher(
        *("lm-lora", "--model", tiny / "model", "--train", "--train-mode", mode, *TIMETABLE),
        *(*write_data(ROWS[mode]), "--group-size", "2", "--max-completion-length", "4"),
        *("--run-name", mode, "--report-to", trackers),
    )
    (run,) = find_runs()
    assert (run.status, run.name, run.config["train_mode"]) == ("finished", mode, mode)
    assert run.series("train_loss")[0].tolist() == [2, 4, 5]
    assert run.series("val_loss")[0].tolist() == [0, 3, 4]
    if trackers != "none":
        readback.assert_trackers_match(run, "adapters")
    speed = run.series("tokens_per_second")[1] / run.series("iterations_per_second")[1]
    assert mode == "grpo" or speed[-1] == pytest.approx(speed[0])  # Every step has as many tokens.
    assert run.series("tokens_per_second")[0].tolist() == ([2, 4, 5] if mode == "sft" else [2, 5])
    sections = group_keys(run.keys())
    if mode == "grpo":
        assert {"Rewards", "Policy", "Generation"} < sections.keys()
    elif mode != "sft":
        assert len(sections["Preferences"]["chosen and rejected_reward"]) == 4
    assert_its_log_imports_alike(run, output)


def test_lm_lora_stops_when_it_diverges(tiny):
    arguments = ["--model", tiny / "model", "--train", *TIMETABLE, *write_data(ROWS["sft"])]
    launcher("lm-lora", *arguments, "--learning-rate", "1e38", code=1)
    assert find_runs()[0].status == "diverged"
    assert not Path("adapters/adapters.safetensors").exists()


@pytest.fixture
def vlm(tiny):
    model = shutil.copytree(tiny / "model", "model")
    return ["vlm", "--model", model, *write_data(ROWS["sft"]), *TIMETABLE, "--output-path", "out"]


def test_vlm(vlm):
    output = launcher(*vlm, "--report-to", "tensorboard", "--project-name", "p")
    (run,) = find_runs("out")
    assert (run.status, run.project) == ("finished", "p")
    assert run.series("train_loss")[0].tolist() == [2, 4, 5]
    assert run.series("val_loss")[0].tolist() == [4, 5]
    assert readback.tensorboard("out") == readback.single_precision(readback.journal(run))
    assert_its_log_imports_alike(run, output)


def test_vlms_own_time_limit_and_resume(vlm):
    launcher(*vlm, "--max-minutes", "1e-9")
    state = ["--resume-state", "out/trainer_state.safetensors"]
    launcher(*vlm, *state, "--resume-adapter-file", "out/adapters.safetensors")
    stopped, resumed = find_runs("out")
    assert (stopped.status, stopped.series("train_loss")[0].tolist()) == ("stopped", [2])
    assert (resumed.status, resumed.series("train_loss")[0].tolist()) == ("finished", [4, 5])
