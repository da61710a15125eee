"""`mlx_report eval`, on runs and on stock mlx-lm's adapters."""

import json
import math
import re
import shutil
import weakref
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models import llama

from mlx_report import evaluate, find_runs
from mlx_report.analysis.stored_results import read_evaluations
from mlx_report.cli import main
from mlx_report.evaluation import models
from mlx_report.integrations.mlx_lm import models as mlx_lm_models
from mlx_report.runs.run import StoredRun
from tests.support import readback
from tests.support.processes import lora, stock_lora
from tests.support.tiny import (
    change_base,
    chat,
    one_at_a_time,
    write_rows,
)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """Make a project with relative paths: a run that learned the task, and one of mlx-lm's."""
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(tiny, project, dirs_exist_ok=True)
    flags = "--model model --data data --train --num-layers 2 --mask-prompt".split()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        learn = "--iters 200 --learning-rate 3e-3 --fine-tune-type full --report-to tensorboard"
        lora(*flags, *learn.split(), "--adapter-path", "sweep/ours")
        stock_lora(*flags, "--iters", "4", "--save-every", "2", "--adapter-path", "sweep/stock")
    return project


@pytest.fixture(autouse=True)
def _in_a_copy(trained, _in_own_folder):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def results(cli, *words):
    return {
        result["name"]: result for result in json.loads(cli("eval", *words, "--json"))["results"]
    }


@pytest.mark.slow
def test_the_scores_equal_a_plain_calculation_on_the_test_set(cli):
    before = set(Path("sweep/stock").iterdir()), set(Path("sweep/ours/best").iterdir())
    by_name = results(cli, "sweep", "--numbered")
    assert list(by_name) == ["base", "ours", "ours @100", "stock", "stock @2", "stock @4"]
    rows = Path("data/test.jsonl").read_text().splitlines()
    size = sum(len(json.loads(row)["messages"][-1]["content"]) for row in rows)
    for name, adapter in {"base": None, "ours": "sweep/ours/best", "stock": "sweep/stock"}.items():
        nll, tokens, correct = one_at_a_time("model", adapter, "data/test.jsonl", masked=True).sum(
            0
        )
        figures = [by_name[name][key] for key in ("nll", "accuracy", "bits_per_byte")]
        expected = [nll / tokens, correct / tokens, nll / size / math.log(2)]
        assert figures == pytest.approx(expected, rel=1e-4)
    assert (by_name["base"]["outcome"], by_name["ours"]["controls"][0]["outcome"]) == (
        None,
        "better",
    )
    assert by_name["stock @2"]["nll"] != by_name["stock @4"]["nll"] == by_name["stock"]["nll"]
    assert before == (set(Path("sweep/stock").iterdir()), set(Path("sweep/ours/best").iterdir()))


def test_answers_are_stock_mlx_lms_and_reach_every_view(cli):
    by_name = results(cli, "sweep/ours", "--generate", "--max-tokens", "20")
    model, tokenizer = mlx_lm.load("model", adapter_path="sweep/ours/best")
    answers = by_name["ours"]["answers"]
    assert answers
    for answer in answers:
        plain = mlx_lm.generate(model, tokenizer, f"Q: {answer['prompt']}\nA: ", max_tokens=20)
        assert (answer["answer"], answer["score"]) == (plain, plain == answer["expected"])
    right = sum(answer["score"] for answer in answers)
    assert by_name["ours"]["score"] == right / 8 > by_name["base"]["score"] == 0
    assert (by_name["base"]["unfinished"], by_name["ours"]["unfinished"]) == (8, 0)

    (run,) = find_runs()
    shown = " ".join(cli("show").split())
    assert f"{right:g} of 8 correct" in shown
    assert "data/test.jsonl" in shown
    assert f"{8 - right:g} of 8 answers are wrong" in (run.path / "report.html").read_text()
    assert readback.tensorboard(run.path)["eval/score"] == [(run.best.step, right / 8)]


def test_the_count_comes_first_and_only_wrong_answers_are_shown(cli):
    Path("my.py").write_text("def score(prompt): return 'cow' not in prompt")
    shown = cli("eval", "sweep/ours", "--scorer", "my.py:score", "--data", "data/valid.jsonl")
    prompts = re.findall(r"\w+ \w+\?", Path("data/valid.jsonl").read_text())
    assert shown.startswith(f"ours: {sum('cow' not in p for p in prompts)} of 8 correct")
    assert len(shown.splitlines()) <= 24
    assert [p for p in prompts if p in shown] == [p for p in prompts if "cow" in p] != []


def test_labels_come_with_a_confusion_table(cli):
    by_name = results(cli, "sweep")
    for name in ("ours", "stock"):
        answers = by_name[name]["answers"]
        labels = by_name[name]["labels"]
        assert labels["recall"].keys() == {answer["expected"] for answer in answers}
        for label, recall in labels["recall"].items():
            correct = [
                answer["answer"] == label for answer in answers if answer["expected"] == label
            ]
            assert (recall, sum(labels["table"][label].values())) == (
                np.mean(correct),
                len(correct),
            )
    assert sum(by_name["stock"]["labels"]["invented"].values()) == 8


@pytest.mark.slow
def test_an_eval_under_other_stop_tokens_erases_no_score(cli):
    true = results(cli, "sweep/ours")["ours"]["score"]
    s = json.loads(Path("model/tokenizer.json").read_text())["model"]["vocab"]["s"]
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [256, s]}))
    cli("eval", "sweep/ours")
    shown = json.loads(cli("show", "--json"))["evaluations"]
    assert sorted(result["task"]["best"] for result in shown if result["task"]) == [0, true]


@pytest.mark.slow
def test_compare_goes_by_the_latest_evaluation(cli, tiny_args):
    lora(*tiny_args, "--mask-prompt", "--adapter-path", "sweep/short")
    cli("eval", "sweep/ours", "--numbered", "--split", "valid")
    cli("eval", "sweep/short")
    monitor = ["compare", "sweep", "--monitor", "eval/nll", "--json"]
    assert json.loads(cli(*monitor))["outcome"] == "not_comparable"
    cli("eval", "sweep/ours")
    compared = json.loads(cli(*monitor))
    assert (compared["outcome"], compared["winner"]["name"]) == ("win", "ours")
    assert len(find_runs("sweep/ours")[0].series("eval/nll")[0]) == 1


@pytest.mark.slow
def test_a_numbered_file_is_loaded_with_its_own_runs_settings(cli, tiny_args):
    lora(*tiny_args, "--adapter-path", "reused")
    before = results(cli, "reused/0000010_adapters.safetensors")["reused @10"]["nll"]
    Path("c.yaml").write_text("lora_parameters: {rank: 8, scale: 1.0, dropout: 0.0}")
    lora(*tiny_args, "--adapter-path", "reused", "--iters", "2", "-c", "c.yaml")
    assert results(cli, "reused/0000010_adapters.safetensors")["reused @10"]["nll"] == before


@pytest.mark.slow
def test_no_result_erases_another(cli):
    Path("kind.py").write_text("def score(answer): return 0.5")
    exact = results(cli, "sweep/ours", "--generate", "--max-tokens", "20")["ours"]
    cli("eval", "sweep/ours", "--examples", "1", "--generate", "--max-tokens", "20")
    assert find_runs()[0].series("eval/nll")[1].tolist() == [exact["nll"]]
    cli("eval", "sweep/ours", "--scorer", "kind.py:score", "--max-tokens", "20", "--split", "valid")
    shown = json.loads(cli("show", "--json"))
    tasks = [
        (e["data"], e["task"]["examples"], e["task"]["best"])
        for e in shown["evaluations"]
        if e["task"]
    ]
    assert tasks == [("data/valid.jsonl", 8, 0.5), ("data/test.jsonl", 8, exact["score"])]
    assert shown["evaluation"]["task"]["best"] == shown["metrics"]["eval/score"]["last"] == 0.5


@pytest.mark.slow
def test_scores_of_different_rows_share_no_column_until_the_runs_share_rows(cli, tiny_args):
    lora(*tiny_args, "--mask-prompt", "--adapter-path", "sweep/short")
    cli("eval", "sweep/ours")
    cli("eval", "sweep/short", "--split", "valid")

    def losses():
        cli("html", "sweep")
        table = Path("report.html").read_text().partition('id="metrics"')[2].partition("</table")[0]
        heads, *rows = (
            re.findall(r"<t[hd].*?>(.*?)</t[hd]>", row) for row in table.split("<tr")[1:]
        )
        return [[row[at] != "-" for row in rows] for at, h in enumerate(heads) if "eval/nll" in h]

    assert losses() == [[True, False], [False, True]]
    assert "test.jsonl" in cli("compare", "sweep", "--metric", "eval/nll")
    cli("eval", "sweep/short")
    cli("eval", "sweep/short", "--split", "valid")
    assert losses() == [[True, True]]
    assert json.loads(cli("compare", "sweep", "--monitor", "eval/nll", "--json"))["examples"] == 8


@pytest.mark.slow
def test_no_secret_in_a_prompt_or_a_row_is_stored(cli, tiny_args):
    token = "hf_" + "a1B2" * 8
    Path("prompts.txt").write_text(f"Is {token} valid?\n")
    write_rows(valid=[chat(f"{n} {token}", f"yes, {token}") for n in range(4)])
    lora(
        *tiny_args,
        "--data",
        "data",
        "--iters",
        "2",
        "--sample-rows",
        "1",
        "--sample-max-tokens",
        "2",
    )
    cli(
        "eval",
        "adapters",
        "--split",
        "valid",
        "--drift",
        "prompts.txt",
        "--generate",
        "--max-tokens",
        "2",
    )
    files = [path for path in Path("adapters").rglob("*") if path.is_file()]
    assert [path for path in files if token.encode() in path.read_bytes()] == []
    assert "Is *** valid?" in cli("show", "adapters")


@pytest.mark.slow
def test_adapters_with_different_masking_are_not_ranked_by_loss(cli, capsys):
    config = Path("sweep/stock/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mask_prompt": False}))
    shown = cli("eval", "sweep", "--no-generate")
    assert "is the best" not in shown
    assert "is ahead" not in shown
    assert "cannot be compared" in shown
    assert main(["eval", "sweep", "model"]) == 2
    assert "--mask-prompt" in capsys.readouterr().err
    assert list(results(cli, "sweep", "model", "--mask-prompt")) == [
        "base",
        "ours",
        "stock",
        "model",
    ]


def test_a_scorer_gets_what_it_asks_for(cli, capsys):
    write_rows("other", test=[chat("new cow?", "moo") | {"worth": n} for n in (1, 2, 6)])
    Path("my.py").write_text(
        "def worth(row, answer, **_): return row['worth']\n"
        "def lengths(output, target): return len(target) - 0 * len(output)\n"
        "def broken(answer): return 1 / 0\n"
    )
    flags = ["sweep/stock", "--data", "other", "--max-tokens", "9", "--scorer"]
    assert results(cli, *flags, "my.py:lengths")["stock"]["score"] == 3
    assert results(cli, *flags, "my.py:worth")["stock"]["score"] == 3
    assert main(["eval", *flags, "my.py:broken"]) == 2
    assert "failed on other/test.jsonl, line 1: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.slow
def test_drift_is_just_below_the_exact_divergence(cli):
    Path("prompts.txt").write_text("How are you?\n")
    by_name = results(cli, "sweep", "model", "--drift", "prompts.txt")
    (base, tokenizer), (tuned, _) = (
        mlx_lm.load("model", adapter_path=path) for path in (None, "sweep/ours/best")
    )
    asked = tokenizer.encode("Q: How are you?\nA: ")
    answer = [
        response.token for response in mlx_lm.stream_generate(base, tokenizer, asked, max_tokens=48)
    ]
    before, after = (
        np.array(mx.softmax(model(mx.array([asked + answer]))[0, len(asked) - 1 :], axis=-1))
        for model in (base, tuned)
    )
    exact = (before * np.log(before / after)).sum(axis=1).mean()
    assert 0.7 * exact < by_name["ours"]["drift"] <= exact
    assert by_name["model"]["drift"] == pytest.approx(0, abs=1e-6)
    assert by_name["stock"]["drift"] < by_name["ours"]["drift"]
    cli("eval", "sweep/ours", "--drift")
    assert "on 36 everyday prompts" in " ".join(cli("show").split())


@pytest.mark.slow
def test_an_interrupted_evaluation_goes_on_where_it_was(cli, monkeypatch):
    stock = models.LossCalculator.run_batch
    batches = []

    def score(*arguments):
        batches.append(1)
        if len(batches) == 4:
            raise KeyboardInterrupt
        return stock(*arguments)

    monkeypatch.setattr(models.LossCalculator, "run_batch", score)
    assert main(["eval", "sweep"]) == 130
    resumed = results(cli, "sweep")
    in_two_goes = len(batches)
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert results(cli, "sweep") == resumed
    assert in_two_goes == (len(batches) - in_two_goes) + 1  # Only the broken batch was done twice.


def test_one_model_is_in_memory_at_a_time(cli, monkeypatch):
    stock = mlx_lm_models.utils.load
    networks = []

    def load(*given, **named):
        assert all(reference() is None for reference in networks)
        loaded = stock(*given, **named)
        networks.append(weakref.ref(loaded[0]))
        return loaded

    monkeypatch.setattr(mlx_lm_models.utils, "load", load)
    cli("eval", "sweep", "--generate", "--max-tokens", "2")
    assert len(networks) > 1
    assert len(networks) == 3


@pytest.mark.slow
def test_from_another_folder_with_leaks_and_no_test_set(cli, monkeypatch):
    Path("data/test.jsonl").unlink()
    monkeypatch.chdir("sweep")
    assert "valid.jsonl, which also chose the best" in cli("eval", "ours", "stock")
    rows = [Path(f"../data/{name}.jsonl").read_text() for name in ("train", "valid")]
    Path("../data/valid.jsonl").write_text("".join(rows))
    output = json.loads(cli("eval", "ours", "stock", "--examples", "10", "--json"))
    assert (output["examples"], output["results"][1]["leaked"]) == (8, 64)


def test_the_rows_of_the_weights_that_a_run_began_from_are_left_out_too(cli, tiny_args):
    rows = {name: Path(f"data/{name}.jsonl").read_text().splitlines() for name in ("train", "test")}
    write_rows(
        "more", train=[chat(f"{n}", "a") for n in range(4)], test=rows["train"][:5] + rows["test"]
    )
    earlier = [
        "--resume-adapter-file",
        "sweep/ours/adapters.safetensors",
        "--fine-tune-type",
        "full",
    ]
    lora(*tiny_args, *earlier, "--data", "more", "--iters", "1")
    assert results(cli, "adapters")["adapters"]["leaked"] == 5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nowhere", "nowhere does not exist"),
        ("data", "data has no trained weights"),
        ("model", "does not record its base model"),
        ("sweep --data model", "model has no test.jsonl or valid.jsonl"),
        (
            "model --model model",
            "the data path was not recorded. Pass --data",
        ),
        ("sweep --data bad.jsonl", "bad.jsonl, line 2: it is not valid JSON"),
        ("sweep --data text.jsonl --generate", "needs prompts and answers"),
        ("sweep --scorer bad.jsonl", "FILE.py:FUNCTION"),
        ("sweep --drift none.txt", "none.txt: No such file"),
    ],
)
def test_a_refusal_names_its_cause(words, cause, capsys):
    write_rows(".", bad=[chat("a", "b"), "{"], text=[{"text": "abc"}])
    assert main(["eval", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_the_cache_knows_a_base_whose_weights_have_changed_places(cli):
    results(cli, "sweep/ours")
    kept = find_runs()[0].series("eval/nll")[1].tolist()
    change_base("weights")
    nll, tokens, _ = one_at_a_time("model", "sweep/ours/best", "data/test.jsonl", masked=True).sum(
        0
    )
    assert results(cli, "sweep/ours")["ours"]["nll"] == pytest.approx(nll / tokens, rel=1e-4)
    assert find_runs()[0].series("eval/nll")[1].tolist() == kept


@pytest.mark.slow
@pytest.mark.parametrize(("most", "code"), [(3, 0), (0, 2)])
def test_a_lack_of_memory_halves_the_batch(most, code, cli, monkeypatch, capsys):
    def with_little_memory(stock):
        def batch(self, rows):
            if len(rows) > most:
                raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")
            return stock(self, rows)

        return batch

    usual = results(cli, "sweep/ours")["ours"]
    monkeypatch.setenv("XDG_CACHE_HOME", "other")
    for kind in (models.LossCalculator, models.GreedyGenerator):
        monkeypatch.setattr(kind, "run_batch", with_little_memory(kind.run_batch))
    assert main(["eval", "sweep/ours", "--json"]) == code
    if not code:
        result = json.loads(capsys.readouterr().out)["results"][1]
        assert (result["answers"], result["nll"]) == (
            usual["answers"],
            pytest.approx(usual["nll"], 1e-4),
        )


@pytest.fixture
def passes(monkeypatch):
    """Record the shape of the tokens in each forward pass."""
    stock = llama.Model.__call__
    shapes = []

    def counted(self, tokens, *more, **options):
        shapes.append(tokens.shape)
        return stock(self, tokens, *more, **options)

    monkeypatch.setattr(llama.Model, "__call__", counted)
    return shapes


@pytest.mark.slow
def test_with_no_memory_to_spare_rows_go_one_at_a_time(cli, monkeypatch, passes):
    usual = results(cli, "sweep/ours", "--max-tokens", "4")["ours"]
    assert max(rows for rows, _ in passes) == 8
    passes.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", "other")
    monkeypatch.setattr(models, "get_batch_memory", lambda: 1)
    result = results(cli, "sweep/ours", "--max-tokens", "4")["ours"]
    assert max(rows for rows, _ in passes) == 1
    assert result["answers"] == usual["answers"]
    assert result["nll"] == pytest.approx(usual["nll"], 1e-4)


@pytest.mark.slow
def test_the_number_of_passes_does_not_grow_with_the_rows(cli, passes):
    rows = [chat(f"what is {number}?", "odd" if number % 2 else "even") for number in range(400)]
    write_rows("many", test=rows)
    cli("eval", "sweep/ours", "--data", "many/test.jsonl", "--max-tokens", "10", "--no-general")
    assert len(passes) < 3 * 10 + 40  # three sets of answers, and then the prompts and the losses


@pytest.mark.slow
def test_stored_scores_are_ours_but_not_those_of_release_0_3(cli):
    cli("eval", "sweep/ours", "--examples", "4")
    stored = read_evaluations(StoredRun(find_runs("sweep/ours")[0].path))
    task = next(evaluation.task for evaluation in stored if evaluation.task)
    assert task.has_built_in_scorer
    assert task.scorer_version != 0


def test_answers_that_the_losses_prove_are_not_generated(learned, monkeypatch):
    shutil.copytree(learned, "learned")
    monkeypatch.chdir("learned")
    stock = models.MLXModel.complete
    counts = []

    def complete(self, prompts, *arguments):
        counts.append(len(prompts))
        return stock(self, prompts, *arguments)

    monkeypatch.setattr(models.MLXModel, "complete", complete)
    quick = evaluate("adapters", shots=0, general=False).as_json()["results"][1]["answers"]
    assert counts[-1] < len(quick) / 2
    monkeypatch.setattr(models.MLXModel, "_find_exact_answers", lambda *arguments: {})
    assert evaluate("adapters", shots=0, general=False).as_json()["results"][1]["answers"] == quick
    assert counts[-1] == len(quick)
