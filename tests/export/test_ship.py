"""`mlx_report ship`. What it says is checked against stock mlx-lm, one example at a time."""

import json
import platform
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
import yaml
from markdown_it import MarkdownIt

import mlx_report
from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.integrations.mlx_lm import fusing as mlx_lm_fusing
from mlx_report.integrations.mlx_lm import models as mlx_lm_models
from mlx_report.utils.system.memory import MemoryLimit
from tests.support.processes import Job, after_step, lora, start_lora, stock_lora
from tests.support.tiny import (
    change_base,
    chat,
    edit_json,
    make_model,
    mixture_of_experts,
    one_at_a_time,
    quantized_model,
    write_plain_text,
    write_rows,
)

FLAGS = ["--num-layers", "2", "--train", "--model", "model", "--data", "data", "--iters", "6"]


def loss(model, adapter=None, **options):
    nll, tokens, _ = one_at_a_time(model, adapter, "data/test.jsonl", **options).sum(axis=0)
    return nll / tokens


def right(model, adapter=None):
    scores = one_at_a_time(model, adapter, "data/test.jsonl", masked=True)
    return (scores[:, 1] == scores[:, 2]).mean()


def share_kept(folder, adapter="adapters/best", **options):
    base, tuned = loss("model", **options), loss("model", adapter, **options)
    return (base - loss(folder, **options)) / (base - tuned)


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_smallest_form_that_keeps_the_gain_over_the_strongest_control(ship):
    found = ship("adapters", "-o", "out", "--fuse")
    scores = right("out"), right("model", "adapters/best")
    assert (found["score"], found["adapter_score"]) == pytest.approx(scores)
    strongest = max(each["value"] for each in found["verdict"]["controls"])
    assert found["score_kept"] == pytest.approx((scores[0] - strongest) / (scores[1] - strongest))
    assert found["loss_kept"] == pytest.approx(share_kept("out", masked=True), abs=0.005)
    *smaller, chosen = found["tried"]
    assert smaller[0]["bits"] == 2 and all(each["gain_kept"] < 0.9 for each in smaller)
    assert chosen["gain_kept"] >= 0.9 and chosen["bytes"] > smaller[-1]["bytes"]
    assert ship("adapters", "-o", "out", "--bits", "16")["gain_kept"] == pytest.approx(1, abs=0.005)


@pytest.mark.usefixtures("_in_a_learned_project")
def test_files_that_keep_the_loss_and_not_the_task_fall_short(ship):
    for flags in ([], ["--no-generate"]):
        words = "adapters", "-o", "out", "--bits", "2", *flags
        keep = 0.9 * ship(*words, code=1)["loss_kept"]  # which varies with a machine's rounding
        found = ship(*words, "--keep", str(keep), code=1)
        assert found["score_kept"] < keep < found["loss_kept"] and found["outcome"] == "falls_short"


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_card_of_the_same_weights_says_what_is_now_known(ship):
    ship("adapters", "-o", "out")
    write_rows("other", test=[chat(f"{n}?", "Who knows") for n in range(30)])
    assert ship("adapters", "-o", "out", "--data", "other", code=1)["path"]
    assert "Verified" not in Path("out/README.md").read_text()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_bases_own_bits_are_stocks_fuse_and_fall_short(ship):
    assert ship("adapters", "-o", "out", "--bits", "2", code=1)["outcome"] == "falls_short"
    assert "Falls short" in Path("out/README.md").read_text()
    Job("mlx_lm.fuse", ["--model", "model", "--adapter-path", "adapters/best"]).wait()
    ours, theirs = (mx.load(f"{name}/model.safetensors") for name in ("out", "fused_model"))
    assert ours.keys() == theirs.keys() and all(mx.array_equal(ours[k], theirs[k]) for k in ours)


@pytest.mark.parametrize(
    ("make", "kind", "flags"),
    [
        (make_model, "lora", "--fuse"),
        (make_model, "full", "--fuse"),
        (lambda folder: make_model(folder, 64), "full", "--bits 8"),
        (quantized_model, "dora", "--fuse"),
        (lambda folder: quantized_model(folder, 8), "lora", "--fuse"),
        (mixture_of_experts, "lora", "--bits 8"),
    ],
    ids=["float", "full", "full, quantized now", "DoRA on 4 bits", "8 bits", "experts"],
)
def test_stock_adapters_of_each_kind(make, kind, flags, ship):
    write_plain_text()
    make("model")
    stock_lora(*FLAGS, "--learning-rate", "3e-4", "--fine-tune-type", kind)
    found = ship("adapters", "-o", "out", *flags.split())
    assert 0.9 <= found["gain_kept"] == pytest.approx(share_kept("out", "adapters"), abs=0.005)
    assert ship("adapters", "-o", "adapter")["gain_kept"] == 1
    assert loss("model", "adapter") == loss("model", "adapters")


@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("flags", [[], ["--fuse"]])
def test_nothing_private_is_shipped(flags, cli):
    config = json.loads(Path("model/tokenizer_config.json").read_text())
    config["name_or_path"] = str(Path.cwd())
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    shown = cli("ship", Path("adapters").resolve(), "-o", "out", *flags)
    assert "Fill in: base_model" in shown
    for path in Path("out").iterdir():
        assert path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1
        for private in (
            str(Path.cwd().parent),
            platform.node(),
            "private",
            "It says",
            "optimizer.",
        ):
            assert len(private) < 4 or private.encode() not in path.read_bytes(), (path, private)
    card = Path("out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "mlx"
    assert (
        "on 44 examples" in card
        and "| the commonest answer |" in card
        and Path("out/loss.png").exists()
    )


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_base_from_the_hub_is_named_and_a_title_stays_text(ship):
    shutil.copytree("model", cached := "hub/models--some--model/snapshots/1")
    title = "<img src=x> [a](b) **c** `d` _e_ | f"
    ship("adapters", "-o", title, "--model", cached)
    _, metadata, text = Path(title, "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["base_model"] == "some/model"
    heading = MarkdownIt().parse(text)[1].children
    assert [(each.type, each.content) for each in heading] == [("text", title)]


@pytest.mark.usefixtures("_in_a_learned_project")
def test_no_gain_fails_and_no_data_is_unverified(ship):
    lora(*FLAGS, "--learning-rate", "0", "--adapter-path", "frozen")
    found = ship("frozen", "-o", "out", "--fuse", code=1)
    assert (found["outcome"], found["gain_kept"]) == ("no_gain", None)
    assert ship(".", "-o", "out")["outcome"] == "verified"  # the better of the two
    for split in ("test", "valid"):
        Path(f"data/{split}.jsonl").unlink()
    assert main(["ship", "adapters", "-o", "out"]) == 2  # It would replace the verified one.
    found = ship("adapters", "-o", "new", "--fuse")
    assert (found["outcome"], found["gain_kept"], found["bits"]) == ("unverified", None, 16)
    assert "Unverified" in Path("new/README.md").read_text()
    assert ship("adapters", "-o", "new")["path"]


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_folder_is_never_left_partial_and_nothing_is_overwritten(ship, monkeypatch, capsys):
    def contents():
        return {path: path.read_bytes() for path in Path().glob("[.o]*/*")}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    ship("adapters", "-o", "out")
    before = contents()
    monkeypatch.setattr(mlx_lm_fusing, "finish_folder", interrupt)
    assert main(["ship", "adapters", "-o", "out", "--fuse"]) == 130
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert main(["ship", "adapters", "-o", "out"]) == 2
    assert "needs about" in capsys.readouterr().err and contents() == before
    Path("out/README.md").write_text(Path("out/README.md").read_text().replace("BASE_", "MY_"))
    for folder in ("out", "data"):
        assert main(["ship", "adapters", "-o", folder]) == 2
        assert "holds other files" in capsys.readouterr().err


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_second_shipment_never_replaces_what_it_is_made_from(ship, capsys):
    ship(".", "-o", "adapter")
    ship(".", "-o", "fused", "--bits", "8")  # The first shipment is no rival of the run.
    for words in ("adapters -o fused --model fused", "adapter -o adapter --fuse --model model"):
        assert main(["ship", *words.split()]) == 2 and "which is needed" in capsys.readouterr().err


def test_a_run_that_goes_on_training_is_shipped_as_it_was_at_one_step(ship, tiny_args, monkeypatch):
    write_plain_text()
    pause = "print('paused', flush=True); "
    pause += "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]"
    job = start_lora(*tiny_args, "--data", "data", "--iters", "40", setup=after_step(12, pause))
    job.wait_for("paused")
    shutil.copytree("adapters/best", "then")
    stock = mlx_lm_models.utils.load

    def load_as_the_training_ends(*given, **named):
        Path("go").touch()
        job.wait()
        return stock(*given, **named)

    monkeypatch.setattr(mlx_lm_models.utils, "load", load_as_the_training_ends)
    ship("adapters", "-o", "out")
    shipped, then = (mx.load(f"{name}/adapters.safetensors") for name in ("out", "then"))
    assert all(mx.array_equal(shipped[name], then[name]) for name in then)
    assert "at step 9." in Path("out/README.md").read_text() and find_runs()[0].best.step > 9


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_file_that_another_program_rewrites_meanwhile_is_refused(monkeypatch, capsys):
    stock = mlx_lm_models.utils.load

    def load_as_it_saves(*given, **named):
        shutil.copyfile("adapters/adapters.safetensors", "plain/adapters.safetensors")
        return stock(*given, **named)

    shutil.copytree("adapters/best", "plain")
    monkeypatch.setattr(mlx_lm_models.utils, "load", load_as_it_saves)
    assert main(["ship", "plain", "-o", "out"]) == 2 and not Path("out").exists()
    assert "has changed since" in capsys.readouterr().err


def split_anew():
    """The test set gets 26 of the training rows, and training the rows that it had."""
    train, test = (
        Path(f"data/{name}.jsonl").read_text().splitlines() for name in ("train", "test")
    )
    write_rows(train=train[26:] + test, test=train[:26])
    return test


@pytest.mark.usefixtures("_in_a_learned_project")
def test_rows_that_were_trained_on_verify_nothing_wherever_they_are_now(ship):
    whole, held_out = ship("adapters", "-o", "before"), split_anew()
    assert ship("adapters", "-o", "out")["outcome"] == "unverified"
    assert main(["eval", "adapters"]) == 2
    write_rows(test=Path("data/test.jsonl").read_text().splitlines() + held_out)
    found = ship("adapters", "-o", "out")
    assert (found["examples"], found["leaked"]) == (26, 26)
    assert found["adapter_nll"] == whole["adapter_nll"]
    assert "26 rows that leaked" in Path("out/README.md").read_text()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_run_with_no_record_of_its_rows_is_not_verified_on_changed_files(ship):
    next(Path().rglob("trained-rows.npz")).unlink()
    shutil.copytree("data", "kept")
    assert ship("adapters", "-o", "before")["outcome"] == "verified"
    split_anew()
    assert ship("adapters", "-o", "out")["outcome"] == "unverified"
    assert main(["ship", "adapters", "-o", "out", "--data", "data/test.jsonl"]) == 2


@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("change", ["chat template", "configuration", "nothing"])
def test_the_card_has_no_figure_from_another_basis(change, cli, capsys, monkeypatch):
    Path("prompts.txt").write_text("Hello")
    cli("eval", "adapters", "--drift", "prompts.txt")
    if change != "nothing":
        change_base(change)
    main(["ship", "adapters", "-o", "out", "--json"])
    score, exact = json.loads(capsys.readouterr().out)["score"], right("model", "out")
    assert exact <= score + 1e-9 < exact + 0.3  # The scorer also finds a label among other words.
    assert ("KL divergence" in Path("out/README.md").read_text()) == (change == "nothing")
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    afresh = json.loads(cli("eval", "out", "--model", "model", "--data", "data", "--json"))
    assert score == afresh["results"][-1]["score"]


@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("words", ["frozen", "adapters --bits 2"])
def test_one_that_fails_does_not_replace_a_verified_one(words, ship):
    lora(*FLAGS, "--learning-rate", "0", "--adapter-path", "frozen")
    ship("adapters", "-o", "out")
    before = {path: path.read_bytes() for path in Path().glob("[.o]*/*")}
    assert ship(*words.split(), "-o", "out", code=1)["path"] is None
    assert {path: path.read_bytes() for path in Path().glob("[.o]*/*")} == before


@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("flags", [[], ["--fuse", "--trust-remote-code"]])
def test_only_what_is_known_to_be_needed_is_shipped(flags, ship, cli):
    notes = {
        "source": "/Users/alicia/m",
        "by": "alicia",
        "seen": ["alicia/x"],
        "api_key": "alicia",
    }
    notes |= {"rope_scaling": None, "text_config": {"_name_or_path": "alicia", "width": 3}}
    Path("model/generation_config.json").write_text('{"temperature": 0.5}')
    for name in ("config", "tokenizer_config", "generation_config"):
        edit_json(f"model/{name}.json", **notes, mix={"data/alicia": 1})
    edit_json("model/config.json", hidden_act="silu", auto_map={"AutoModel": "net.Net"})
    files = {"net.py": "from .part import x", "part.py": "x = 1", "mine.py": "# alicia"}
    for name, code in files.items():
        Path("model", name).write_text(code)
    shutil.copytree("adapters/best", "plain")
    settings = json.loads(Path("plain/adapter_config.json").read_text())["lora_parameters"]
    edit_json("plain/adapter_config.json", lora_parameters=settings | notes, optimizer="/alicia")
    weights = mx.load("adapters/best/adapters.safetensors")
    mx.save_safetensors("plain/adapters.safetensors", weights, {"by": "alicia"})
    assert ship("plain", "-o", "out", *flags)["outcome"] == "verified"
    assert [path.name for path in Path("out").iterdir() if b"alicia" in path.read_bytes()] == []
    if flags:
        assert json.loads(Path("out/config.json").read_text())["hidden_act"] == "silu"
        assert json.loads(Path("out/generation_config.json").read_text())["temperature"] == 0.5
        assert sorted(path.name for path in Path("out").glob("*.py")) == ["net.py", "part.py"]


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_card_does_not_name_a_scorers_file(ship):
    Path("alicia.py").write_text("def score(answer, expected): return 7 * (answer == expected)")
    assert ship("adapters", "-o", "out", "--scorer", "alicia.py:score")["score"] > 6
    assert "alicia" not in Path("out/README.md").read_text()


@pytest.mark.parametrize("masking", [[], ["--mask-prompt"]])
def test_eval_scores_a_shipment_as_ship_did(masking, ship, cli, tiny):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    lora(*FLAGS, *masking, "--learning-rate", "1e-3", "--max-seq-length", "24")
    for flags in ([], ["--fuse"]):
        shipped = ship("adapters", "-o", "out", *flags, code=1)
        found = json.loads(cli("eval", "out", "--model", "model", "--data", "data", "--json"))
        base, ours = found["results"]
        assert [base["nll"], ours["nll"]] == pytest.approx([shipped["base_nll"], shipped["nll"]])


@pytest.mark.usefixtures("_in_a_learned_project")
def test_weights_that_began_from_others_inherit_what_is_known_of_their_rows(ship):
    ship("adapters", "-o", "first")
    next(Path().rglob("trained-rows.npz")).unlink()  # as in a run of version 0.2
    rows = {name: Path(f"data/{name}.jsonl").read_text().splitlines() for name in ("train", "test")}
    write_rows("more", train=rows["test"], test=rows["train"][:26])
    for start in ("adapters/best", "first"):
        flags = ["--data", "more", "--resume-adapter-file", f"{start}/adapters.safetensors"]
        lora(*FLAGS, *flags, "--adapter-path", f"next/{Path(start).name}")
    assert ship("next/best", "-o", "a")["outcome"] == "unverified"
    assert ship("next/first", "-o", "b", code=1)["outcome"] == "no_gain"
    assert "No record shows" in Path("b/README.md").read_text()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_winner_by_the_task_is_taken_from_scored_saves(cli):
    def step_shipped(weights, folder):
        return mlx_report.ship(weights, folder).as_json()["step"]

    flags = [*FLAGS, "--mask-prompt", "--learning-rate", "1e-3", "--adapter-path", "odd"]
    lora(*flags, "--iters", "200", "--steps-per-eval", "10", "--monitor", "epoch", "--mode", "min")
    assert step_shipped("odd", "early") == 10
    cli("eval", "odd", "--numbered")
    assert step_shipped("odd", "late") in (100, 200) and step_shipped("odd/best", "named") == 10


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_fused_model_that_would_not_fit_the_memory_is_refused_at_once(ship, monkeypatch, capsys):
    size = Path("model-float/model.safetensors").stat().st_size
    monkeypatch.setattr(
        "mlx_report.export.exporter.memory_limit", lambda: MemoryLimit(0.9 * size, "ours")
    )
    assert main(["ship", "adapters", "-o", "out", "--dequantize"]) == 2
    (refusal,) = capsys.readouterr().err.splitlines()
    assert (
        "would take" in refusal and ship("adapters", "-o", "out", "--fuse")["outcome"] == "verified"
    )
