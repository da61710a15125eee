"""Warnings and errors about bad data and ineffective settings, and training despite them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from mlx_report import find_runs
from mlx_report.analysis.findings.rules import diagnose_run
from tests.support.processes import Job, after_step, lora, start_lora, stock_lora, wait_for
from tests.support.tiny import chat, make_model, same_weights, write_rows

VALID_ROWS = [chat(f"{n} plus 1", f"is {n + 1}") for n in range(24)]
HELD_OUT = [chat(f"café {n}", f"is {n}") for n in range(8)]
TOO_LONG = [chat(f"{n} " + "q" * 60, "a") for n in range(8)]
MASKED_FLAGS = ["--data", "data", "--mask-prompt", "--max-seq-length", "48"]


SETTING_FINDINGS = ("setting", "warmup", "unfit_weights")


def read_finding_messages(*kinds):
    """Return the messages of the latest run's findings of these kinds."""
    return [
        finding.message
        for finding in diagnose_run(find_runs("adapters")[-1])
        if finding.kind in kinds
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\r\n" + text.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.encode("utf-32-be"),
    ],
    ids=["BOM, CRLF and blank lines", "UTF-16 and CR", "UTF-32 without a mark"],
)
def test_other_encodings_and_line_endings_train_like_clean_files(saved, tiny_args):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in VALID_ROWS + HELD_OUT)
    for folder, data in {"clean": text.encode(), "data": saved(text)}.items():
        Path(folder).mkdir()
        Path(folder, "train.jsonl").write_bytes(data)
    Path("data/valid.jsonl").touch()
    stock_lora(*tiny_args, "--data", "clean", "--iters", "8", "--adapter-path", "stock")
    lora(*tiny_args, "--data", "data", "--iters", "8")
    assert same_weights("stock", "adapters")


@pytest.mark.parametrize(
    ("rows", "line", "cause"),
    [
        ([*VALID_ROWS, "", '{"messages": oops'], 26, "not valid JSON"),
        ([{"question": 1}, *VALID_ROWS], 1, "its keys are 'question'"),
        ([*VALID_ROWS[:3], {"Messages": []}], 4, "it has no 'messages'"),
        ([*VALID_ROWS[:3], "7"], 4, "not a JSON object"),
    ],
    ids=["malformed", "first row", "when it is drawn", "a number"],
)
def test_data_error_is_one_line_that_names_the_file_and_line(rows, line, cause, tiny_args):
    write_rows(train=rows)
    output = lora(*tiny_args, "--data", "data", code=2).output
    last = output.splitlines()[-1]
    assert last.startswith(f"mlx_report: data/train.jsonl, line {line}: ")
    assert cause in last
    assert "Traceback" not in output


def test_data_problems_are_printed_first_and_stored_once_across_a_resume(tiny_args):
    write_rows(train=[*VALID_ROWS[:8], chat("why", None), *VALID_ROWS[8:]], valid=VALID_ROWS[:4])
    output = lora(*tiny_args, "--data", "data", "--iters", "2").output
    lora(*tiny_args, "--data", "data", "--iters", "3", "--resume")
    assert output.index("data/train.jsonl, line 9: no answer") < output.index("Step 0")
    assert [message.partition(":")[0] for message in read_finding_messages("leak")] == [
        "data/valid.jsonl, lines 1-4"
    ]


def test_a_bad_test_row_is_named_before_the_training(tiny_args):
    write_rows(train=VALID_ROWS, test=[*HELD_OUT[:3], {"Messages": []}])
    output = lora(*tiny_args, "--data", "data", "--iters", "1", "--test", code=2).output
    assert output.index("data/test.jsonl, line 4") < output.index("[1/1]")


def test_preflight_samples_large_splits_and_checks_small_ones_fully_when_out_of_time(tiny_args):
    no_time = """
        from mlx_report.training.lora import preflight
        preflight._TOKENIZE_SECONDS = dict.fromkeys(preflight._TOKENIZE_SECONDS, 0)
    """
    write_rows(train=[chat(f"{n}", "a") for n in range(150)], valid=HELD_OUT + TOO_LONG[:1])
    output = lora(*tiny_args, *MASKED_FLAGS, "--iters", "1", setup=no_time).output
    assert "Checked a sample: 100 of 150 rows in data/train.jsonl. " in output
    assert "data/valid.jsonl, line 9" in output


@pytest.mark.slow
def test_batches_without_targets_are_skipped_and_resume_stays_exact(tiny_args):
    write_rows(train=VALID_ROWS + TOO_LONG, valid=HELD_OUT)
    output = lora(*tiny_args, *MASKED_FLAGS, "--adapter-path", "whole").output
    assert output.count("Skipping it") == 1
    assert "lines 25-32: no target token is left" in output
    lora(*tiny_args, *MASKED_FLAGS, setup=after_step(13, "os.kill(os.getpid(), 9)"), code=-9)
    lora(*tiny_args, *MASKED_FLAGS, "--resume")
    assert same_weights("whole", "adapters")
    assert set(np.isfinite(find_runs("adapters")[0].series("train_loss")[1])) == {True}


def test_data_without_any_targets_is_refused(tiny_args):
    write_rows(train=TOO_LONG)
    assert "no batch has any tokens" in lora(*tiny_args, *MASKED_FLAGS, code=2).output


def test_rows_without_targets_do_not_affect_validation_or_test_loss(tiny_args):
    write_rows(train=VALID_ROWS, valid=HELD_OUT + TOO_LONG, test=HELD_OUT + TOO_LONG)
    lora(*tiny_args, *MASKED_FLAGS, "--iters", "2", "--test")
    write_rows(train=VALID_ROWS, valid=HELD_OUT, test=HELD_OUT)
    lora(*tiny_args, *MASKED_FLAGS, "--iters", "1", "--adapter-path", "without")
    (run,) = find_runs("adapters")
    (without,) = find_runs("without")
    losses = run.series("val_loss")[1]
    assert losses[0] == pytest.approx(without.series("val_loss")[1][0], rel=1e-6)
    assert run.series("test_loss")[1][0] == pytest.approx(losses[-1], rel=1e-6)


@pytest.mark.parametrize(
    ("factor", "kind"), [("50", "loss_spike"), ("float('nan')", "non_finite_loss")]
)
def test_a_finding_names_the_lines_of_its_batch(factor, kind, tiny_args):
    rows = [chat(f"{n} plus 1", f"is {n + 1}") for n in range(200)]
    write_rows(train=["", *rows[:130], chat("q" * 40, "odd"), *rows[130:199]])
    odd_loss = f"""
        import mlx.core as mx
        from mlx_lm.tuner import trainer
        stock, defaults = trainer.default_loss, trainer.train.__defaults__
        def loss(model, batch, lengths):
            value, tokens = stock(model, batch, lengths)
            return value + mx.where(lengths.max() > 40, {factor}, 0), tokens
        trainer.train.__defaults__ = tuple(loss if d is stock else d for d in defaults)
    """
    flags = ["--data", "data", "--iters", "100", "--steps-per-report", "2"]
    lora(*tiny_args, *flags, setup=odd_loss, MLX_DISABLE_COMPILE="1")
    assert "data/train.jsonl, lines 130-133" in read_finding_messages(kind)[0]


def test_plan_shows_epochs_and_disk_usage_and_resume_can_add_epochs(tiny):
    flags = ["--model", tiny / "model", "--data", tiny / "data", "--train", "--num-layers", "2"]
    flags += ["--val-batches", "1"]
    output = lora(
        *flags, "--epochs", "1.5", "--grad-accumulation-steps", "3", "--save-every", "6"
    ).output
    assert "Plan: 24 steps, 1.5 epochs, 8 optimizer updates; disk up to " in output
    assert "Validating on 4 of 8 examples" in output
    stats = [path.stat() for path in Path("adapters").rglob("*.*")]
    used = sum({stat.st_ino: stat.st_size for stat in stats}.values())
    assert used == pytest.approx(float(re.search(r"up to (\S+) MB", output)[1]) * 1e6, rel=0.15)
    assert "not both" in lora(*flags, "--epochs", "1", "--iters", "1", code=2).output
    Job("mlx_report.cli", ["resume", "adapters", "--epochs", "2"]).wait()
    assert find_runs()[0].summary.step == 32


LORA_YAML = "lora_parameters: {rank: 8, scale: 20.0, dropout: 0.0, %s}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("yaml", "warnings"),
    [
        (
            "lora_layers: 1\niterations: 4\nlr: 1\nrank: 4\n" + LORA_YAML % "alpha: 16",
            [
                "'num_layers'?",
                "'iters'?",
                "'learning_rate'?",
                "'rank' under lora_parameters?",
                "alpha has no",
            ],
        ),
        (
            LORA_YAML % "keys: [self_attn.q_proj, qkv]",
            ["keys ['qkv']; valid keys include mlp.down_proj"],
        ),
        ("lr_schedule: {name: cosine_decay, arguments: [1e-3, 9], warmup: 6}", ["warm-up takes 6"]),
        ("lr_schedule: {name: cosine_decay, arguments: [1e-3, 2]}", ["near zero for 75% of the 8"]),
        ("lr_schedule: {name: cosine_decay, arguments: [1e-3, 6], warmup: 2}", []),
        ("grad_accumulation_steps: 9", ["nothing is learned"]),
    ],
    ids=["names", "keys", "warm-up", "decay", "sound", "no update"],
)
def test_ineffective_settings_are_reported_before_training(yaml, warnings, tiny_args):
    Path("c.yaml").write_text(yaml)
    output = lora(*tiny_args, "-c", "c.yaml", "--iters", "8", MLX_DISABLE_COMPILE="1").output
    assert len(read_finding_messages(*SETTING_FINDINGS)) == len(warnings)
    for warning, message in zip(warnings, read_finding_messages(*SETTING_FINDINGS), strict=True):
        assert warning in message
        assert output.index(warning) < output.index("Step 0")


@pytest.mark.slow
def test_resuming_past_the_end_of_a_schedule_warns_and_the_advice_works(tiny_args):
    def train(updates, *flags):
        Path("c.yaml").write_text(
            f"lr_schedule: {{name: cosine_decay, arguments: [1e-3, {updates}]}}"
        )
        return lora(*tiny_args, "-c", "c.yaml", *flags, MLX_DISABLE_COMPILE="1").output

    train(4, "--iters", "4")
    assert "to 6 updates" in train(4, "--iters", "6", "--resume")
    assert "near zero" not in train(10, "--iters", "10", "--steps-per-report", "1", "--resume")
    assert find_runs()[0].series("learning_rate")[1][-1] > 0


def test_mismatches_with_the_initial_adapter_are_reported(tiny_args):
    Path("c.yaml").write_text("lora_parameters: {rank: 2, scale: 5.0, dropout: 0.0}")
    uncompiled = {"MLX_DISABLE_COMPILE": "1"}
    earlier = ["--iters", "1", "--num-layers", "2"]
    lora(*tiny_args, "-c", "c.yaml", *earlier, "--adapter-path", "earlier", **uncompiled)
    Path("c.yaml").write_text("lr_schedule: {name: cosine_decay, arguments: [1e-3, 3], warmup: 1}")
    flags = ["--resume-adapter-file", "earlier/adapters.safetensors", "--num-layers", "1"]
    lora(*tiny_args, *flags, "-c", "c.yaml", "--iters", "4", **uncompiled)
    expected = ["its rank is 2", "14 of its 28 arrays", "scale 5.0", "warm-up starts again"]
    for words, message in zip(expected, read_finding_messages(*SETTING_FINDINGS), strict=True):
        assert words in message


@pytest.mark.parametrize("case", ["no layer matches", "is quantized"])
def test_settings_that_crash_mlx_lm_are_refused_in_one_line(case, tiny_args, tmp_path):
    if case == "is quantized":
        source = make_model(tmp_path / "wide", width=64)
        Job("mlx_lm.convert", ["--hf-path", source, "--mlx-path", "q", "-q"]).wait()
        flags = ["--model", "q", "--fine-tune-type", "full"]
    else:
        Path("c.yaml").write_text(LORA_YAML % "keys: [qkv]")
        flags = ["-c", "c.yaml"]
    Job("mlx_lm.lora", [*tiny_args, *flags, "--adapter-path", "stock"]).wait(1)
    output = lora(*tiny_args, *flags, code=2).output
    assert case in output.splitlines()[-1]
    assert "Traceback" not in output


def test_a_log_gets_a_line_with_the_time_left_during_a_long_step(tiny_args):
    short_heartbeat = """
        from mlx_report.training.lora import display
        display.MAX_SILENCE_SECONDS = 0.05
    """
    job = start_lora(
        *tiny_args, "--iters", "4", setup=short_heartbeat + after_step(3, "time.sleep(999)")
    )
    wait_for(lambda: re.search(r"\[3/4\] .*eta \d+s", job.output))
