"""Verdicts on preference, reward and vision training, from `check` to `ship`."""

import json
import random
import shlex
import textwrap
from pathlib import Path

import numpy as np
import pytest

from mlx_report import check, compare, evaluate, find_runs, ship
from mlx_report.analysis import stored_results as stored
from mlx_report.cli import main
from tests.support.processes import Job
from tests.support.tiny import chat, one_at_a_time, write_rows
from tests.support.tiny_vlm import make_pictures, make_vlm

pytestmark = pytest.mark.external

SOUNDS = {"cat": "m", "dog": "w"}
REWARDS = """
from mlx_lm_lora.trainer.grpo_reward_functions import register_reward_function
@register_reward_function()
def likeness(prompts, completions, answer, types=None):
    pairs = zip(completions, answer)
    return [float(text.isalpha() and text.islower() == target.islower()) for text, target in pairs]
"""


def run_launcher(*arguments, fault=""):
    setup = f"import mlx.core as mx; mx.random.seed(0)\n{textwrap.dedent(fault)}"
    return Job("mlx_report.cli", arguments, setup=setup, MLX_DISABLE_COMPILE="1").wait().output


def train_lm_lora(model, mode, flags, fault=""):
    Path("c.yaml").write_text("fuse: false\nlora_parameters: {rank: 8, scale: 10.0, dropout: 0.0}")
    common_flags = (
        f"--train -c c.yaml --data data --batch-size 4 --val-batches 12 --train-mode {mode}"
    )
    return run_launcher(
        "lm-lora", "--model", model, *common_flags.split(), *flags.split(), fault=fault
    )


def write_pairs(answers):
    """Write pairs made by `answers(right, wrong, rng)`. Return the test rows."""
    rng = random.Random(0)
    rows = []
    for number in range(176):
        animal, other = rng.sample(list(SOUNDS), 2)
        chosen, rejected = answers(SOUNDS[animal], SOUNDS[other], rng)
        rows.append(
            {"prompt": f"{number} {animal} {animal}", "chosen": chosen, "rejected": rejected}
        )
    write_rows(train=rows[:80], valid=rows[80:128], test=rows[128:])
    return rows[128:]


def get_baseline_outcomes(verdict):
    return {baseline.name: baseline.outcome for baseline in verdict.controls}


@pytest.mark.parametrize("mode", ["dpo", "orpo"])
def test_preference_training_works_from_check_to_ship(mode, tiny, cli):
    held_out = write_pairs(lambda right, wrong, _: (right, wrong))
    model = tiny / "model"
    assert check(model=model, data="data").problems == []
    train_lm_lora(model, mode, "--iters 160 --steps-per-eval 160 --learning-rate 1e-3 --beta 0.5")
    (run,) = find_runs()
    assert run.best.key == "val_preferred"
    assert run.verdict.outcome == "better"
    per_token = []
    for side in ("chosen", "rejected"):
        write_rows(side, test=[chat(row["prompt"], row[side]) for row in held_out])
        row_stats = [
            one_at_a_time(model, adapter, f"{side}/test.jsonl", masked=True)
            for adapter in (None, run.best.path)
        ]
        per_token.append(np.array([stats[:, 0] / stats[:, 1] for stats in row_stats]))
    verdict = evaluate(run).verdict
    assert [verdict.base.value, verdict.base.tuned] == pytest.approx(
        (per_token[0] < per_token[1]).mean(1)
    )
    assert verdict.get_baseline("blind").value == 0.5
    assert "mlx_report ship" in cli("show")
    shipped = ship(run, "out", fuse=True)
    assert shipped.outcome == "verified"
    assert shipped.as_json()["preferred"] == verdict.base.tuned


def test_pairs_that_teach_only_length_or_nothing_are_no_gain(tiny):
    write_pairs(lambda right, wrong, rng: rng.sample([right, wrong], 2))
    train_lm_lora(
        tiny / "model",
        "dpo",
        "--iters 40 --steps-per-eval 10 --learning-rate 3e-3 --adapter-path luck",
    )
    assert find_runs("luck")[0].verdict.outcome != "better"
    write_pairs(lambda *_: ("no no no", "no"))
    problems = check(model=tiny / "model", data="data").problems
    assert "longer_chosen" in [problem.kind for problem in problems]
    train_lm_lora(tiny / "model", "dpo", "--iters 40 --learning-rate 3e-3")
    baseline = evaluate("adapters").verdict.get_baseline("blind")
    assert baseline.length_rule == "longer"
    assert baseline.value == 1
    assert ship("adapters", "out").outcome == "no_gain"


@pytest.mark.usefixtures("_in_a_learned_project")
def test_verdict_reports_when_both_answers_became_less_likely():
    rows = [
        {"prompt": f"{n} cat?", "chosen": "Who knows", "rejected": "Who knowz"} for n in range(60)
    ]
    first_row = json.loads(Path("data/train.jsonl").read_text().splitlines()[0])
    prompt = first_row["messages"][0]["content"]
    from mlx_lm import generate, load

    model, tokenizer = load("model-float")
    base_output = generate(
        model,
        tokenizer,
        tokenizer.apply_chat_template(chat(prompt, "")["messages"][:1], add_generation_prompt=True),
    )
    rows = [row | {"chosen": f"{base_output}a", "rejected": f"{base_output}b"} for row in rows]
    write_rows(train=rows[:20], valid=rows[20:], test=rows[20:])
    train_lm_lora("model-float", "dpo", "--iters 20 --learning-rate 1e-2 --adapter-path dpo")
    assert find_runs("dpo")[0].verdict.has_lowered_both_answers


def test_check_finds_and_removes_faulty_pairs(tiny):
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "nay"} for n in range(20)]
    rows[2]["rejected"] = "yes"
    rows[4] |= {"chosen": "long " * 9 + "a", "rejected": "long " * 9 + "b"}
    write_rows(train=rows[:15], valid=[rows[0] | {"rejected": "never"}, *rows[15:]])
    settings = {"model": tiny / "model", "max_seq_length": 30}
    lines_by_kind = {
        problem.kind: problem.lines
        for problem in check(data="data", write="clean", **settings).problems
    }
    assert lines_by_kind == {"same_pair": [3], "cut_pair": [5], "truncated": [5], "leak": [1]}
    assert check(data="clean", **settings).ok


def test_reward_training_works_from_check_to_ship(tiny, cli):
    rows = [
        {"prompt": f"{n} {'xy'[n % 2] * 6}", "answer": "aA"[n % 2], "system": "."}
        for n in range(160)
    ]
    write_rows(train=rows[:64], valid=rows[64:112], test=rows[112:])
    Path("rewards.py").write_text(REWARDS)
    assert check(model=tiny / "model", data="data", train_mode="grpo").ok
    flags = (
        "--reward-functions-file rewards.py --reward-functions likeness --group-size 8 --beta 0.0"
    )
    train_lm_lora(
        tiny / "model",
        "grpo",
        f"{flags} --max-completion-length 1 --iters 80 --steps-per-eval 80 --learning-rate 1e-3",
    )
    (run,) = find_runs()
    assert run.best.key == "val_reward"
    assert run.best.value == run.series("val_reward")[1].max()
    assert run.verdict.outcome == "better"
    assert run.best.value <= 1
    assert main(["ship", "adapters", "-o", "out"]) == 2  # It would have to run the file.
    cli(*shlex.split(cli("show").rpartition("Next: mlx_report")[2]))
    shipped = ship(run, "out", scorer="reward", fuse=True)
    assert shipped.outcome == "verified"
    assert shipped.score == shipped.adapter_score


def test_supervised_runs_get_a_verdict_and_a_tested_winner(tiny):
    for name, learning_rate in {"good": 3e-3, "weak": 1e-5}.items():
        flags = f"--data {tiny / 'data'} --iters 20 --learning-rate {learning_rate}"
        train_lm_lora(tiny / "model", "sft", f"{flags} --adapter-path {name}")
    comparison = compare("good", "weak")
    assert comparison.outcome == "win"
    assert comparison.winner.name == "good"
    by_loss = stored.read_best_validation(comparison.winner).loss_verdict
    assert get_baseline_outcomes(by_loss)["base"] == "better"
    assert not comparison.winner.verdict.rests_on_loss
    # The baselines come after training, and are still those of the base model.
    evaluated = evaluate("good", split="valid", generate=False).verdict
    assert [baseline.value for baseline in by_loss.controls] == pytest.approx(
        [baseline.value for baseline in evaluated.controls], rel=1e-4
    )


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_vision_verdict_compares_with_shuffled_images(is_shuffled, tiny):
    model = make_vlm(Path("model"), tiny / "model")
    data = make_pictures(Path("data").resolve(), train=48, valid=36, is_shuffled=is_shuffled)
    flags = "--iters 120 --steps-per-eval 40 --batch-size 4 --val-batches -1 --learning-rate 3e-3"
    flags += " --train-type full"
    run_launcher("vlm", "--model", model, "--data", data, "--output-path", "out", *flags.split())
    (run,) = find_runs()
    verdict = run.verdict
    assert get_baseline_outcomes(verdict)["base"] == "better"
    assert (verdict.outcome == "improved") == (not is_shuffled)  # Only its loss is known.
    assert verdict.base.tuned == pytest.approx(run.best.value, rel=1e-3)
    assert verdict.picked_from == 3

    evaluated = evaluate("out")
    assert evaluated.figures["eval/nll"] == pytest.approx(verdict.base.tuned, rel=1e-4)
    by_loss = evaluated.as_json()["results"][1]["by_loss"]
    assert (by_loss["outcome"] == "improved") == (not is_shuffled)
    if is_shuffled:
        assert evaluated.outcome != "better"
    assert main(["ship", "out", "-o", "shipped"]) == 2


def test_a_vision_verdict_takes_every_class_from_a_sorted_file(tiny):
    model = make_vlm(Path("model"), tiny / "model")
    data = make_pictures(Path("data").resolve(), train=12, valid=90)
    lines = (data / "valid.jsonl").read_text().splitlines(keepends=True)
    (data / "valid.jsonl").write_text("".join(lines[::3] + lines[1::3] + lines[2::3]))
    flags = "--iters 2 --batch-size 1 --val-batches 25 --output-path out"
    run_launcher("vlm", "--model", model, "--data", data, *flags.split())
    (run,) = find_runs()
    chosen = [loss.line for loss in stored.read_validation(run, 0).tuned]
    assert len(chosen) == 25
    assert {(line - 1) // 30 for line in chosen} == {0, 1, 2}

    base, adapter = evaluate("out", examples=25, generate=False).as_json()["results"]
    assert [base["nll"], adapter["nll"]] == pytest.approx(
        [run.verdict.base.value, run.verdict.base.tuned], rel=1e-4
    )


def test_preference_verdict_survives_a_failing_baseline(tiny):
    write_pairs(lambda right, wrong, _: (right, wrong))
    fault = """
        from mlx_report.integrations.mlx_lm.losses import LossCalculator
        stock = LossCalculator.run_batch
        def batch(self, rows):
            assert len(rows[0].tokens) < 60, "the few-shot rows are too long"
            return stock(self, rows)
        LossCalculator.run_batch = batch
    """
    train_lm_lora(tiny / "model", "dpo", "--iters 160 --learning-rate 1e-3 --beta 0.5", fault)
    verdict = find_runs()[0].verdict
    assert verdict.base.metric.key == "eval/preferred"
    assert get_baseline_outcomes(verdict) == {"base": "better", "blind": "better"}
    assert list(verdict.setup.left_out) == ["prompted"]


def test_a_verdict_on_pairs_is_of_weights_that_were_kept(tiny):
    write_pairs(lambda right, wrong, _: (right, wrong))
    train_lm_lora(tiny / "model", "dpo", "--iters 15 --steps-per-eval 10 --no-keep-best")
    (run,) = find_runs()
    assert run.verdict.step == 15
    assert run.verdict.base.tuned == evaluate(run, split="valid").verdict.base.tuned
