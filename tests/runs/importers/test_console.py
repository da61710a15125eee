"""Importing console logs. These are written for the tests, in the trainers' formats."""

import io
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.runs.importers import importing
from mlx_report.runs.importers.console.parser import parse_log
from mlx_report.utils.training_callback import STATUSES
from tests.support import readback
from tests.support.processes import lora, stock_lora

TRAIN_FIELDS = (
    "Learning Rate 1.000e-05, It/sec {}, Tokens/sec 300.500, Trained Tokens {}, Peak mem 4.250 GB"
)
LOG = f"""Loading pretrained model
Starting training..., iters: 25
Iter 1: Val loss 3.125, Val took 2.000s
Iter 10: Train loss 2.750, {TRAIN_FIELDS.format("0.500", 6000)}
Iter 20: Val loss 2.250, Val took 2.100s
Iter 20: Train loss 2.375, {TRAIN_FIELDS.format("0.500", 12000)}
Iter 20: Saved adapter weights to a/adapters.safetensors and a/0000020_adapters.safetensors.
Iter 25: Train loss 2.125, {TRAIN_FIELDS.format("1.000", 15000)}
Saved final weights to a/adapters.safetensors.
Test loss 2.200, Test ppl 9.025.
"""
EXPECTED = {
    "val_loss": [(0, 3.125), (19, 2.25)],
    "val_time": [(0, 2), (19, 2.1)],
    "train_loss": [(10, 2.75), (20, 2.375), (25, 2.125)],
    "learning_rate": [(step, 1e-5) for step in (10, 20, 25)],
    "iterations_per_second": [(step, 0.5) for step in (10, 20, 25)],
    "tokens_per_second": [(step, 300.5) for step in (10, 20, 25)],
    "trained_tokens": [(10, 6000), (20, 12000), (25, 15000)],
    "peak_memory": [(step, 4.25) for step in (10, 20, 25)],
    "test_loss": [(25, 2.2)],
    "test_perplexity": [(25, 9.025)],
}


def import_log(log):
    Path("train.log").write_bytes(log if isinstance(log, bytes) else log.encode())
    assert main(["import", "train.log", "--log-dir", "out"]) == 0
    return find_runs("out")


def format_lines(pattern):
    return "".join(pattern.format(line) for line in LOG.splitlines())


LOG_VARIANTS = {
    "clean": LOG,
    "colours": format_lines("\x1b[92m{}\x1b[0m\n").replace("loss 2", "loss \x1b[1m2"),
    "carriage returns": format_lines("{}\r"),
    "CRLF and BOM": format_lines("{}\r\n").encode("utf-8-sig"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16 without a mark": LOG.encode("utf-16-be"),
    "Shift-JIS": f"学習を開始\n{LOG}".encode("shift_jis"),
    "timestamps": format_lines("2026-01-02 03:04:05,678 [INFO] {}\n"),
    "indented": format_lines("\xa0   > {}  \n\n"),
    "glued": format_lines("\rCalculating loss...:  40%|████  | 2/5 [00:01<00:02]{}\n"),
    "redrawn": LOG.replace("Iter 1:", "Iter 1: Val loss 3.125, Val took 2.000s\nIter 1:"),
    "no last newline": LOG.strip(),
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_a_log_is_read_in_any_encoding_and_with_any_decoration(variant, caplog):
    (run,) = import_log(LOG_VARIANTS[variant])
    assert readback.journal(run) == EXPECTED
    assert run.status == "finished"
    assert caplog.text == ""
    assert run.name == "train"
    assert run.summary.seconds is None


def test_a_log_cut_anywhere_yields_no_false_number():
    keys_read = set()
    for cut in range(len(LOG)):
        for run in parse_log(LOG[:cut]).runs:
            for step, values in run.build_records():
                keys_read.update(values)
                for key, value in values.items():
                    assert (step, value) in EXPECTED[key], LOG[:cut]
    assert keys_read == set(EXPECTED)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            "Iter 1: Val loss 3.000, Val took 1.000s\n"
            "Iter 10: Train loss 2.000, It/sec 1.500, Tokens/sec 9.000\n",
            {1: {"val_loss": 3, "val_time": 1}},
        ),
        (
            f"Iter 10: Train loss 2.000, {TRAIN_FIELDS.format('1.000', '34211.0')}\n"
            "Iter 10: Val loss 3.000, Val took 1.000s\n",
            {10: {"val_loss": 3, "trained_tokens": 34211}},
        ),
        (
            "     1    val 2.871    11.02s\n    20    2.604 ▼    1,792      2.9k\n",
            {0: {"val_loss": 2.871}, 20: {"tokens_per_second": 1792, "trained_tokens": 2900}},
        ),
        (
            "".join(
                f" 50%|█ | 10/25 [00:01]{{'Epoch': {e}, 'Step': 10, 'Loss': '1.{e}000'}}\n"
                for e in (0, 1)
            ),
            {10: {"train_loss": 1.0}, 35: {"train_loss": 1.1}},
        ),
        (
            "Training (iteration 5):\ntrain_loss=1.5, trained_tokens=31,940, lr_x=1e-05\n"
            "Validation (iteration 5):\nval_loss=2\n",
            {5: {"train_loss": 1.5, "trained_tokens": 31940, "lr_x": 1e-5, "val_loss": 2}},
        ),
        (
            "Iter 4: Train loss 0.600, Chosen reward -0.100, Accuracy 0.750, Margin 0.200\n",
            {4: {"train_chosen_reward": -0.1, "train_accuracies": 0.75, "train_margins": 0.2}},
        ),
        (
            "Iter 4: loss -0.020, total_r_mean 1.500, kl 0.010, lr 1.000e-06, peak_mem 3.000GB\n",
            {4: {"train_loss": -0.02, "train_total_rewards_mean": 1.5, "peak_memory": 3}},
        ),
        (
            "Iter 5:\n---\nLoss: 0.250\nTotal Rewards:  μ=1.500, σ=0.250\n  • Hit limit: 20.0%\n"
            "  • tidy: μ=0.900, σ=0.000, cov=50.00%\nSpeed: 0.500 it/s, 25.0 tok/s\n===\n",
            {
                5: {
                    "train_loss": 0.25,
                    "train_tidy_coverage": 0.5,
                    "train_hit_max_tokens_ratio": 0.2,
                }
            },
        ),
        (
            "Iter 2: KLPO loss=0.1250, reward=0.5000, KL=0.001000, tokens=64, route=token/mc\n",
            {2: {"train_loss": 0.125, "train_kl": 0.001, "trained_tokens": 64}},
        ),
    ],
    ids=[
        "first",
        "old-order",
        "table",
        "vlm-dict",
        "vlm-block",
        "dpo",
        "grpo-line",
        "grpo-block",
        "klpo",
    ],
)
def test_every_trainers_log_format_is_read(log, expected, caplog):
    (run,) = import_log(log)
    for step, values in expected.items():
        assert {key: dict(readback.journal(run)[key]).get(step) for key in values} == values
    assert caplog.text == ""


def test_the_output_of_the_installed_mlx_lm_is_read(tiny_args):
    lora(*tiny_args)
    (run,) = import_log(stock_lora(*tiny_args).output)
    (ours,) = find_runs("adapters")
    assert run.status == "finished"
    assert run.config["iters"] == 20
    assert run.series("val_loss")[0].tolist() == [0, 9, 19]
    assert run.series("train_loss")[1] == pytest.approx(ours.series("train_loss")[1], abs=5e-4)


def test_each_run_in_a_log_gets_its_own_status():
    head = LOG.partition("Iter 20")[0]
    metal = "libc++abi: terminating due to uncaught exception: [METAL] Insufficient Memory\n"
    bare = head.partition("25\n")[2]
    runs = import_log(
        LOG + head + metal + head + "KeyboardInterrupt\n" + bare.replace("2.750", "nan") + head
    )
    assert [run.status for run in runs] == [
        "finished",
        "crashed",
        "interrupted",
        "diverged",
        "crashed",
    ]
    assert runs[1].reason == "[METAL] Insufficient Memory"
    assert math.isnan(runs[3].summary.train_loss)


def test_unreadable_reports_are_counted_and_shown(caplog):
    (run,) = import_log(LOG.replace("2.750", "2,750").replace("2.375", "?"))
    assert run.series("train_loss")[0].tolist() == [25]
    assert "2 report lines" in caplog.text
    assert "line 4: Iter 10: Train loss 2,750" in caplog.text


def test_a_log_is_read_from_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert main(["import", "-", "--log-dir", "out"]) == 0
    assert readback.journal(find_runs()[0]) == EXPECTED


@pytest.mark.parametrize(("text", "cause"), [("hello", "or the console"), (LOG, "limit")])
def test_a_file_that_cannot_be_imported_leaves_nothing(text, cause, capsys, monkeypatch):
    monkeypatch.setattr(importing, "MAX_LOG_BYTES", 100)
    Path("x.log").write_text(text)
    assert main(["import", "x.log"]) == 2
    assert cause in capsys.readouterr().err
    assert find_runs() == []


PIECES = [
    *LOG.replace("\n", " \n ").split(" "),
    "▼",
    "val",
    "1e999k",
    "nan",
    "\r",
    "Iter 0:",
    "9" * 30,
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=40))
def test_no_log_breaks_the_parser(pieces):
    runs = parse_log(LOG.partition("Iter 20")[0] + " ".join(pieces)).runs
    assert runs
    for run in runs:
        assert run.infer_outcome()[0] in STATUSES
        assert all(step >= 0 for step, _ in run.build_records())


@pytest.mark.parametrize(
    ("has_report", "error", "cause"),
    [
        (
            False,
            "[METAL] Command buffer execution failed: Insufficient Memory",
            "ran out of memory",
        ),
        (
            False,
            "RuntimeError: [metal::malloc] Attempting to allocate 9 bytes",
            "ran out of memory",
        ),
        (True, "RuntimeError: [metal::malloc] Resource limit (499000) exceeded.", "out of buffers"),
    ],
)
def test_a_metal_error_gets_advice_on_what_ran_out(has_report, error, cause, cli):
    lines = ["Starting training..., iters: 500"]
    if has_report:
        lines.append("Iter 10: Train loss 1.8")
    lines.append(error)
    Path("train.log").write_text("\n".join(lines) + "\n")
    cli("import", "train.log")
    (finding,) = json.loads(cli("show", "--json"))["findings"]
    assert cause in finding["advice"]
    assert ("before its first report" in finding["message"]) != has_report
