"""Reporting from the real mlx-lm-lora and mlx-vlm trainers, on tiny models."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.views.metric_groups import group_keys
from tests.support import readback
from tests.support.processes import Job

pytestmark = pytest.mark.external

PREFERENCE = {"prompt": "cat?", "chosen": "meow", "rejected": "woof woof"}
ROWS = {
    "sft": {
        "messages": [{"role": "user", "content": "cat?"}, {"role": "assistant", "content": "meow"}]
    },
    "dpo": PREFERENCE,
    "orpo": PREFERENCE,
    "grpo": {"prompt": "cat?", "answer": "meow", "system": "Say it."},
}
SCHEDULE_FLAGS = [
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
    """Write splits that repeat one row, and return the flags that select them."""
    Path("data").mkdir()
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    return ["--data", "data"]


def run_launcher(*arguments, code=0):
    job = Job("mlx_report.cli", arguments, MLX_DISABLE_COMPILE="1")
    return job.wait(code).output


def assert_imported_log_matches_run(run, output):
    Path("console.log").write_text(output)
    assert main(["import", "console.log", "--log-dir", "imported"]) == 0
    (imported,) = find_runs("imported")
    shortened = {key for key in imported.keys() if re.search("accuracy_|int_|format_|xml_", key)}
    for key in {*imported.keys()} - shortened - {"iterations_per_second", "tokens_per_second"}:
        assert imported.series(key)[0].tolist() == run.series(key)[0].tolist(), key
        assert imported.series(key)[1] == pytest.approx(run.series(key)[1], rel=1e-3, abs=0.06), key
    assert {"train_loss", "val_loss"} < {*imported.keys()}


@pytest.mark.parametrize("mode", ROWS)
def test_lm_lora_reports_each_training_mode(mode, tiny):
    trackers = "tensorboard,wandb,swanlab" if mode == "grpo" else "none"  # It has the most keys.
    output = run_launcher(
        *("lm-lora", "--model", tiny / "model", "--train", "--train-mode", mode, *SCHEDULE_FLAGS),
        *(*write_data(ROWS[mode]), "--group-size", "2", "--max-completion-length", "4"),
        *("--run-name", mode, "--report-to", trackers),
    )
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.name == mode
    assert run.config["train_mode"] == mode
    assert run.series("train_loss")[0].tolist() == [2, 4, 5]
    assert run.series("val_loss")[0].tolist() == [0, 3, 4]
    if trackers != "none":
        readback.assert_trackers_match(run, "adapters")
    tokens_per_step = run.series("tokens_per_second")[1] / run.series("iterations_per_second")[1]
    if mode != "grpo":  # Every step has the same number of tokens.
        assert tokens_per_step[-1] == pytest.approx(tokens_per_step[0])
    assert run.series("tokens_per_second")[0].tolist() == ([2, 4, 5] if mode == "sft" else [2, 5])
    sections = group_keys(run.keys())
    if mode == "grpo":
        assert {"Rewards", "Policy", "Generation"} < sections.keys()
    elif mode != "sft":
        assert len(sections["Preferences"]["chosen and rejected_reward"]) == 4
    assert_imported_log_matches_run(run, output)


def test_lm_lora_stops_when_it_diverges(tiny):
    arguments = ["--model", tiny / "model", "--train", *SCHEDULE_FLAGS, *write_data(ROWS["sft"])]
    run_launcher("lm-lora", *arguments, "--learning-rate", "1e38", code=1)
    assert find_runs()[0].status == "diverged"
    assert not Path("adapters/adapters.safetensors").exists()


@pytest.fixture
def vlm_args(tiny):
    model = shutil.copytree(tiny / "model", "model")
    return [
        "vlm",
        "--model",
        model,
        *write_data(ROWS["sft"]),
        *SCHEDULE_FLAGS,
        "--output-path",
        "out",
    ]


def test_vlm_reports_to_the_journal_and_tensorboard(vlm_args):
    output = run_launcher(*vlm_args, "--report-to", "tensorboard", "--project-name", "p")
    (run,) = find_runs("out")
    assert run.status == "finished"
    assert run.project == "p"
    assert run.series("train_loss")[0].tolist() == [2, 4, 5]
    assert run.series("val_loss")[0].tolist() == [4, 5]
    assert readback.tensorboard("out") == readback.single_precision(readback.journal(run))
    assert_imported_log_matches_run(run, output)


def test_mlx_vlm_time_limit_and_resume_state_give_two_runs(vlm_args):
    run_launcher(*vlm_args, "--max-minutes", "1e-9")
    state = ["--resume-state", "out/trainer_state.safetensors"]
    run_launcher(*vlm_args, *state, "--resume-adapter-file", "out/adapters.safetensors")
    stopped, resumed = find_runs("out")
    assert stopped.status == "stopped"
    assert stopped.series("train_loss")[0].tolist() == [2]
    assert resumed.status == "finished"
    assert resumed.series("train_loss")[0].tolist() == [4, 5]


def test_mlx_lm_lora_trains_with_the_arguments_of_a_sweep_agent(tiny):
    flags = ["--model", str(tiny / "model"), "--train", *write_data(ROWS["sft"]), *SCHEDULE_FLAGS]
    trial = ["--learning_rate=0.02", "--batch_size=1", "--lora_parameters.rank=2", "--fuse=False"]
    run_launcher("lm-lora", *flags, *trial)
    (run,) = find_runs()
    assert run.series("learning_rate")[1][0] == pytest.approx(0.02)
    adapter_config = json.loads((run.best.path / "adapter_config.json").read_text())
    assert adapter_config["lora_parameters"]["rank"] == 2


def test_mlx_vlm_trains_with_the_settings_of_a_sweep_agent(vlm_args, monkeypatch):
    trial = {"learning_rate": 0.02, "lora_rank": 2, "train_vision": False}
    parameters = {name: {"value": value} for name, value in trial.items()}
    Path("trial.yaml").write_text(json.dumps(parameters))
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "trial.yaml")
    run_launcher(*vlm_args, "--learning_rate=0.02", "--train_vision=False")
    (run,) = find_runs("out")
    assert run.series("learning_rate")[1][0] == pytest.approx(0.02)
    assert run.config["lora_rank"] == 2
