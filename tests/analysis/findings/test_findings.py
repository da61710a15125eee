"""Diagnosing runs, and whether the advice works when it is followed."""

import contextlib
import json
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from mlx_report import find_runs
from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.analysis.findings.rules import diagnose_run
from tests.support.processes import Job, lora, stock_lora
from tests.support.runs import store
from tests.support.tiny import make_data

STEPS = np.arange(10, 1010, 10)
FALLING = 1 + 2 * np.exp(-STEPS / 100)
RELAPSE = FALLING + (STEPS > 500)


def list_finding_kinds(run):
    return [finding.kind for finding in diagnose_run(run)]


def every_tenth(values):
    """Return every tenth value by its step, as validations would be reported."""
    return dict(zip(STEPS[::10].tolist(), values[::10], strict=True))


def replace_point(values, index, value):
    return [*values[:index], value, *values[index + 1 :]]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15, 0.3])
@pytest.mark.parametrize("reports", [20, 100, 1000])
def test_healthy_noisy_runs_raise_no_alarm(noise, reports):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        trend = 1 + 2 * np.exp(-np.linspace(0, 6, reports))
        checks = range(0, reports, reports // 10)
        run = store(
            train_loss=trend * rng.lognormal(0, noise, reports),
            val_loss={10 * i: trend[i] * rng.lognormal(0, min(noise, 0.03)) for i in checks},
            tokens_per_second=400 * rng.lognormal(0, min(noise, 0.15), reports),
            peak_memory=np.maximum.accumulate(8 + rng.random(reports)),
        )
        assert [finding for finding in diagnose_run(run) if finding.alarm] == []


@pytest.mark.parametrize(
    ("kind", "step", "run"),
    [
        ("divergence", 510, {"train_loss": [*FALLING[:50], *[math.nan] * 50]}),
        ("divergence", 510, {"train_loss": [*FALLING[:50], *[12] * 50]}),
        ("divergence", 20, {"train_loss": [5, 50, 30, 12, 9, 6, 5], "val_loss": {0: 4, 70: 5}}),
        ("loss_spike", 610, {"train_loss": replace_point(FALLING, 60, 4)}),
        (
            "overfitting",
            310,
            {"train_loss": 3 - STEPS / 400, "val_loss": every_tenth(1 + abs(STEPS - 310) / 900)},
        ),
        (
            "overfitting",
            100,
            {"train_loss": FALLING[:30] - 1, "val_loss": {0: 3, 100: 1, 300: 1.4}},
        ),
        (
            "overfitting",
            500,
            {
                "loss": 3 - STEPS / 400,
                "val/acc": every_tenth(0.9 - abs(STEPS - 510) / 2000) | {500: 1},
            },
        ),
        (
            "relapse",
            410,
            {"train_loss": RELAPSE, "val_loss": every_tenth(RELAPSE)},
        ),
        ("nan_validation", 20, {"train_loss": FALLING, "val_loss": [math.nan] * 2}),
        ("untrained_best", 0, {"train_loss": FALLING, "val_loss": {0: 1, 500: 1.03, 1000: 1.01}}),
        ("endless_samples", 20, {"unfinished_samples": [0, 1]}),
        ("large_cache", None, {"active_memory": [2, 2], "cache_memory": [1, 19]}),
        ("no_learning", 1000, {"train_loss": 3 + 0 * STEPS, "val_reward_score": [1]}),
        ("no_learning", 1000, {"train_loss": 3 + 0.1 * np.sin(STEPS)}),
        ("still_improving", 910, {"val_loss": every_tenth(3 - STEPS / 500)}),
        ("warmup", 1000, {"learning_rate": STEPS / 1e7}),
        ("slowdown", 610, {"tokens_per_second": [400] * 60 + [200] * 40}),
        ("memory_growth", 1000, {"active_memory": 4 + STEPS / 200}),
        ("swapping", None, {"samples": {0: {"swap_growth": 0}, 15: {"swap_growth": 3}}}),
        ("crash", 1000, {"train_loss": FALLING, "status": "crashed"}),
    ],
)
def test_each_fault_is_found_alone_and_at_its_step(kind, step, run):
    (finding,) = diagnose_run(store(**run))
    assert (finding.kind, finding.step) == (kind, step)


@pytest.mark.parametrize(
    ("reading", "cause"),
    [
        ({"thermal_pressure": 2}, "thermal pressure"),
        ({"on_battery": 1}, "on battery"),
        ({"low_power_mode": 1}, "low power mode"),
        ({"swap_growth": 4}, "swap grew by 4 GB"),
    ],
)
def test_system_metrics_explain_a_slowdown(reading, cause):
    def get_message(second):
        run = store(tokens_per_second=[400] * 60 + [200] * 40, samples={second: reading})
        return next(finding.message for finding in diagnose_run(run) if finding.kind == "slowdown")

    assert cause in get_message(700)
    assert cause not in get_message(100)


def test_a_policy_gradient_loss_is_not_judged_by_its_shape():
    assert (
        list_finding_kinds(
            store(train_loss=replace_point([0.01] * 40, 30, 0.6), train_reward_mean=[1])
        )
        == []
    )


def test_one_negative_loss_leaves_the_other_findings_on():
    losses = replace_point(replace_point(FALLING, 60, 4), 30, -0.01)
    assert list_finding_kinds(store(train_loss=losses)) == ["loss_spike"]


def test_a_loss_that_is_often_negative_gets_a_note_that_it_was_not_judged():
    (finding,) = diagnose_run(store(train_loss=FALLING - 2))
    assert (finding.kind, finding.alarm) == ("negative_loss", False)


@pytest.mark.parametrize("later", [[1.2, 1.5, 2], [1.1, 1.2, 1.3], [0.8, 0.9, 1.4]])
def test_a_training_loss_that_rose_after_the_best_step_is_not_said_to_fall(later):
    run = store(train_loss=[5, 3, 1, *later], val_loss={0: 5, 30: 1.2, 60: 2})
    (finding,) = diagnose_run(run)
    assert "fell" not in finding.message


def test_advice_in_a_comparison_is_the_learning_rate_of_its_leader():
    leader = store("a", config={"lr": 1e-5, "width": 1}, val_loss=[3, 2, 1])
    wild = store("b", config={"lr": 1e-3, "width": 2}, train_loss=[2, math.nan], val_loss=[3])
    comparison = compare_runs([wild, leader])
    (finding,) = comparison.findings[comparison.ranked[1]]
    assert "1e-05" in finding.advice.words


def test_loss_near_zero_is_not_reported_as_diverged():
    losses = [0, 0, 0, 0.001, 0, 0, 0.001, 0.001]
    assert list_finding_kinds(store(config={"no_keep_best": False}, train_loss=losses)) == []


def get_advice(kind, folder="."):
    """Return the advice for one kind of finding, in the newest run under a folder."""
    return next(
        str(finding.advice)
        for finding in diagnose_run(find_runs(folder)[-1])
        if finding.kind == kind
    )


def test_one_lucky_validation_near_the_end_does_not_hide_overfitting():
    jumpy = [7.3, 2.6, 2.3, 2.3, 3.0, 3.7, 3.2, 4.0, 3.7, 3.6, 4.4, 3.1, 4.7]
    assert list_finding_kinds(store(train_loss=np.geomspace(2, 0.5, 13), val_loss=jumpy)) == [
        "overfitting"
    ]


def test_relapse_is_detected_in_the_loss_without_padding():
    run = store(
        train_loss=dict(
            zip(range(5, 45, 5), [4.3, 2.2, 2.1, 4.6, 8.6, 6.1, 6.1, 5.1], strict=True)
        ),
        val_loss={0: 7.27, 19: 6.63, 39: 4.6, 40: 4.54},
        val_nll={0: 5.95, 19: 4.22, 39: 5.0, 40: 5.37},
    )
    (finding,) = diagnose_run(run)
    assert finding.kind == "relapse"
    assert "without padding from 4.22 to 5.37" in finding.message
    assert (
        finding.advice.words
        == "Lower the learning rate. Even the best weights are from after the rise."
    )


def test_still_improving_checks_the_unpadded_loss_only_for_a_padded_metric():
    falling = [1, 0.8, 0.6, 0.45, 0.3, 0.17]
    turning = [1, 0.8, 0.7, 0.65, 0.64, 0.65]
    assert list_finding_kinds(store(val_loss=falling, val_nll=turning)) == []
    by_errors = store(val_wer=falling, val_loss=turning).judged_by("val_wer")
    assert list_finding_kinds(by_errors) == ["still_improving"]


@pytest.mark.parametrize(
    "series",
    [
        {"val_loss": [0.6, 0.395, 0.415, 0.389]},
        {"val_loss": [3, 2, 1.5, 1, *[math.nan] * 6]},
        {"val_acc": [0.1, 0.3, 0.5, 0.7, *[math.nan] * 6]},
        {"val_loss": [3, 2, 1.5, 1], "train_loss": [3, 2, 1.5, 1, *[math.nan] * 6]},
        {"val_loss": {0: 2, 20: 30, 30: 20, 40: 9}, "train_loss": [40, 30, 20, 9]},
    ],
)
def test_noisy_or_diverged_run_is_not_advised_to_train_longer(series):
    assert "still_improving" not in list_finding_kinds(store(**series))


def test_a_validation_loss_is_not_quoted_as_a_training_loss():
    (finding,) = diagnose_run(store(val_loss={0: 2.25, 40: 9}, train_loss=[40, 30, 20, 9]))
    assert finding.kind == "divergence"
    assert "validation loss, 2.25" in finding.message


def test_advised_learning_rate_is_one_that_worked_in_a_sibling_run():
    def get_advised_rate(run):
        return float(re.search(r"about ([\de.-]*\d)", diagnose_run(run)[0].advice.words)[1])

    def store_trial(rate, losses, **config):
        return store(
            f"sweep/{rate}", config={"lr": rate, **config}, train_loss=losses, val_loss=losses
        )

    diverged = store_trial(1.0, [2, 2, 50, math.nan])
    assert get_advised_rate(diverged) == 0.1
    store_trial(0.1, [2, 2, 30, math.nan])
    assert get_advised_rate(diverged) == 0.01
    store_trial(0.02, [2, 1, 0.1], optimizer="another")
    store_trial(0.003, [2, 1, 0.5])
    store_trial(0.0001, [2, 1.9, 1.8])
    assert get_advised_rate(diverged) == 0.003
    assert get_advised_rate(store_trial(1e-9, [2.0] * 30)) == 0.003
    flat = store("sweep/flat", config={"lr": 0.003}, train_loss=[2.0] * 30)
    assert "about" not in diagnose_run(flat)[0].advice.words


def test_metric_at_its_ceiling_gets_no_learning_rate_advice():
    (finding,) = diagnose_run(store(val_acc={0: 0.96, 50: 0.96, 99: 0.96}))
    assert (finding.kind, finding.learning_rate_factor) == ("untrained_best", None)


@pytest.mark.slow
def test_advised_learning_rate_fixes_the_problem(tiny_args):
    for kind, rate in {"no_learning": "1e-6", "divergence": "1e38"}.items():
        flags = [*tiny_args, "--iters", "40", "--adapter-path", kind, "--fine-tune-type", "full"]
        lora(*flags, "--learning-rate", rate, code=None)
        lora(*flags, *re.search(r"--learning-rate [\de.-]*\d", get_advice(kind, kind))[0].split())
        assert kind not in list_finding_kinds(find_runs(kind)[-1])


@pytest.mark.slow
def test_advice_to_train_longer_works_with_and_without_checkpoints(tiny_args, cli):
    flags = [*tiny_args, "--learning-rate", "1e-4", "--iters", "60", "--data", make_data("data")]
    lora(*flags)
    command = shlex.split(get_advice("still_improving").partition("To continue: ")[2])
    Job("mlx_report.cli", command[1:]).wait()
    best = find_runs()[0].best
    assert best.step > 100
    cli("clean", "--yes")
    resume_flags = re.search(r"--resume-adapter-file \S+", get_advice("still_improving"))[0].split()
    lora(*flags, *resume_flags, "--adapter-path", "more", "--iters", "5")
    assert find_runs("more")[0].series("val_loss")[1][0] == best.val_loss


def test_advice_for_plain_mlx_lm_logs_works(tiny_args, cli):
    lines = stock_lora(*tiny_args, "--adapter-path", "adapters").output.splitlines()
    saved = next(index for index, line in enumerate(lines) if "0000010_" in line)
    Path("cut.log").write_text("\n".join(lines[: saved + 1]))
    cli("import", "cut.log", "--log-dir", "cut")
    resume_flags = re.search(r"--resume-adapter-file \S+", get_advice("crash", "cut"))[0].split()
    with contextlib.chdir("adapters"):  # This mlx-lm prints only the file's name.
        stock_lora(*tiny_args, *resume_flags, "--adapter-path", "more", "--iters", "1")

    cut_off = ["--mask-prompt", "--max-seq-length", "8", "--adapter-path", "nan"]
    Path("nan.log").write_text(stock_lora(*tiny_args, *cut_off).output)
    cli("import", "nan.log", "--log-dir", "nan")
    advice = get_advice("divergence", "nan")
    assert "Raise --max-seq-length" in advice
    assert "learning" not in advice


def test_crash_finding_includes_the_last_readings():
    run = store(
        status="crashed", train_loss=[2.5], peak_memory=[30], samples={5: {"free_memory": 0.2}}
    )
    assert "loss 2.5, peak memory 30 GB, free memory 200 MB" in diagnose_run(run)[0].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--iters 160 --learning-rate 3e-3 --save-every 160", []),
        ("--iters 60 --learning-rate 1e-4", ["still_improving"]),
        (
            "--iters 50 --learning-rate 0 --val-batches 1 --stock-validation",
            ["no_learning", "validation_subsets"],
        ),
        ("--iters 5 --max-seq-length 20", ["truncated"]),
        ("--iters 5 -c warm.yaml", ["warmup"]),
        ("--iters 120 --data few", ["overfitting"]),
    ],
)
def test_real_fine_tunes_give_the_expected_findings(flags, expected, tiny_args, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "few").mkdir()
    for split in ("train", "valid"):  # Random words, which can only be learned by heart.
        rows = ({"text": "".join(rng.choice([*"abcd"], 24))} for _ in range(4))
        (tmp_path / f"few/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    schedule = "lr_schedule: {name: cosine_decay, arguments: [1e-3, 20], warmup: 50}"
    (tmp_path / "warm.yaml").write_text(schedule)
    lora(*tiny_args, *flags.split())
    assert list_finding_kinds(find_runs()[0]) == expected
