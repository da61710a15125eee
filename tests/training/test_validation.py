"""Which samples a fine-tune validates on, and which results it stores for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlx_report import find_runs
from mlx_report.analysis.stored_results import read_best_validation
from mlx_report.runs.results import Losses, read_results
from tests.support.processes import lora
from tests.support.tiny import chat, one_at_a_time, quantized_model, write_rows

VARIED_LENGTH_ROWS = [
    chat(f"{'why ' * (number % 9)}{number}?", "so " * (1 + number % 5)) for number in range(23)
]


def read_sample_losses(folder, step):
    (run,) = find_runs(folder)
    return read_results(run.path, run.journals.history().validations[step], Losses).tuned


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "dora", "full", "quantized"])
def test_per_sample_losses_match_an_unbatched_calculation(kind, tiny, tiny_args):
    shutil.copytree(tiny / "data", "data")
    write_rows(valid=VARIED_LENGTH_ROWS)
    model = quantized_model("q") if kind == "quantized" else tiny / "model"
    flags = ["--model", model, "--data", "data", "--iters", "4", "--max-seq-length", "50"]
    flags += ["--fine-tune-type", kind.replace("quantized", "lora")]
    if kind != "full":
        flags.append("--mask-prompt")
    lora(*tiny_args, *flags)
    reference = one_at_a_time(
        model, "adapters", "data/valid.jsonl", masked=kind != "full", limit=50
    )
    losses = read_sample_losses("adapters", 4)
    assert [loss.line for loss in losses] == list(range(1, 24))
    np.testing.assert_allclose(
        [(loss.nll, loss.tokens, loss.correct) for loss in losses], reference, rtol=1e-4
    )
    (run,) = find_runs()
    (nll, tokens, correct) = reference.sum(axis=0)
    assert run.series("val_nll")[1][-1] == pytest.approx(nll / tokens, rel=1e-5)
    assert run.series("val_token_accuracy")[1][-1] == pytest.approx(correct / tokens)


@pytest.mark.slow
def test_the_examples_are_chosen_by_content(tiny, tiny_args, cli):
    for name, rows in {"data": VARIED_LENGTH_ROWS, "turned": VARIED_LENGTH_ROWS[::-1]}.items():
        shutil.copytree(tiny / "data", name)
        write_rows(name, valid=rows)
    shutil.copytree(tiny / "model", "copy")
    choices = {
        "a": "--data data --val-batches 2",
        "b": "--data turned --val-batches 4 --batch-size 2 --seed 7 --model copy",
        "c": "--data data --val-batches 3",
    }
    for name, flags in choices.items():
        lora(*tiny_args, "--iters", "2", "--adapter-path", name, *flags.split())
    a, b, c = ({loss.id for loss in read_sample_losses(name, 2)} for name in choices)
    assert len(a) == 8
    assert len(c) == 12
    assert a == b < c
    assert {loss.id for loss in read_sample_losses("a", 0)} == a
    compared = json.loads(cli("compare", "--json"))
    assert compared["examples"] == 8
    assert "model" not in compared["differences"]


@pytest.mark.slow
def test_the_end_of_a_run_has_its_verdict_and_both_test_losses(tiny, tiny_args):
    shutil.copytree(tiny / "data", "data")
    leak = Path("data/train.jsonl").read_text().splitlines()[0]
    write_rows(valid=[*VARIED_LENGTH_ROWS, leak])
    flags = [*tiny_args, "--data", "data", "--test", "--test-batches", "-1"]
    Path("c.yaml").write_text("lr_schedule: {name: exponential_decay, arguments: [1e-3, 1.4]}")
    words = " ".join(lora(*flags, "--iters", "40", "-c", "c.yaml").output.split())
    (run,) = find_runs()
    assert 0 < run.best.step < 39
    assert "Verdict:" in words
    assert run.verdict.base.examples == 23
    assert "1 row that leaked" in words
    reference = one_at_a_time(tiny / "model", None, "data/valid.jsonl")[:-1].sum(axis=0)
    assert run.series("val_nll")[1][0] == pytest.approx(reference[0] / reference[1], rel=1e-5)
    best, last = (run.series(key)[1][0] for key in ("best_test_loss", "test_loss"))
    assert f"{best:.4g} for the best weights" in words
    assert f"{last:.4g} for the last" in words
    test_only_flags = [word for word in flags if word != "--train"]
    assert (
        f"Test loss {best:.3f}" in lora(*test_only_flags, "--adapter-path", "adapters/best").output
    )


def test_plain_text_run_does_not_suggest_eval(tiny_args):
    write_rows(**{name: [{"text": f"{name} {n}"} for n in range(4)] for name in ("train", "valid")})
    output = lora(*tiny_args, "--data", "data", "--iters", "2").output
    assert find_runs()[0].verdict.rests_on_loss
    assert "mlx_report eval" not in output


def test_samples_of_held_out_rows_come_with_their_answers(tiny, tiny_args):
    flags = ["--sample-prompt", "hi", "--sample-rows", "2", "--sample-max-tokens", "3"]
    lora(*tiny_args, "--iters", "2", *flags)
    (run,) = find_runs()
    rows = (tiny / "data/valid.jsonl").read_text().splitlines()
    for number in (2, 3):
        parts = (next(run.media(f"samples/{number}/{part}")) for part in ("prompt", "expected"))
        assert json.dumps(chat(*(text.text for _, text in parts))) in rows
        assert [step for step, _ in run.media(f"samples/{number}")] == [0, 1, 2]


@pytest.mark.slow
def test_the_verdict_is_of_weights_that_were_kept(tiny, tiny_args, cli):
    Path("c.yaml").write_text("lr_schedule: {name: exponential_decay, arguments: [1e-3, 1.4]}")
    lora(*tiny_args, "--iters", "40", "-c", "c.yaml", "--no-keep-best")
    summary = json.loads(cli("show", "--json"))
    nll, tokens, _ = one_at_a_time(tiny / "model", "adapters", tiny / "data/valid.jsonl").sum(0)
    assert summary["best"]["step"] < summary["verdict"]["step"] == 40
    assert summary["verdict"]["outcome"] is not None
    by_loss = read_best_validation(find_runs()[0]).loss_verdict
    assert by_loss.base.tuned == pytest.approx(nll / tokens, rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    ["--monitor eval/score", "--monitor test_loss --test", "--monitor val_nll --val-batches 0"],
)
def test_monitor_that_will_never_be_reported_is_refused(flags, tiny_args):
    assert "is not logged" in lora(*tiny_args, *flags.split(), code=2).output
    assert not list(Path().rglob("*.safetensors"))


def test_suggested_monitors_are_the_metrics_reported_repeatedly(tiny_args):
    flags = [*tiny_args, "--sample-rows", "1", "--sample-max-tokens", "1", "--no-system-metrics"]
    offered = lora(*flags, "--monitor", "bleu", code=2).output.partition("Choose from ")[2]
    lora(*flags)
    (run,) = find_runs()
    recurring = {key for key in run.keys() if len(run.series(key)[0]) > 1}
    assert set(offered.strip().split(", ")) == recurring


def test_best_weights_that_are_the_last_count_as_kept(tiny_args, cli):
    flags = ["--no-keep-best", "--no-checkpoints", "--iters", "15", "--save-every", "100"]
    output = lora(*tiny_args, *flags).output
    assert find_runs()[0].best.step == 15
    assert "Weights: adapters (step 15)" in output
    assert "Weights: adapters\n" in cli("show")
