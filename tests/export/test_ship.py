"""`mlx_report ship`. Its results are checked against plain mlx-lm, one sample at a time."""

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


def compute_test_loss(model, adapter=None, **options):
    nll, tokens, _ = one_at_a_time(model, adapter, "data/test.jsonl", **options).sum(axis=0)
    return nll / tokens


def compute_accuracy(model, adapter=None):
    scores = one_at_a_time(model, adapter, "data/test.jsonl", masked=True)
    return (scores[:, 1] == scores[:, 2]).mean()


def compute_retained_gain(folder, adapter="adapters/best", **options):
    base = compute_test_loss("model", **options)
    tuned = compute_test_loss("model", adapter, **options)
    return (base - compute_test_loss(folder, **options)) / (base - tuned)


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_picks_the_smallest_format_that_keeps_the_gain_over_the_best_baseline(ship):
    result = ship("adapters", "-o", "out", "--fuse")
    scores = compute_accuracy("out"), compute_accuracy("model", "adapters/best")
    assert (result["score"], result["adapter_score"]) == pytest.approx(scores)
    strongest = max(baseline["value"] for baseline in result["verdict"]["controls"])
    assert result["score_kept"] == pytest.approx((scores[0] - strongest) / (scores[1] - strongest))
    assert result["loss_kept"] == pytest.approx(
        compute_retained_gain("out", masked=True), abs=0.005
    )
    *smaller, chosen = result["tried"]
    assert smaller[0]["bits"] == 2
    assert all(attempt["gain_kept"] < 0.9 for attempt in smaller)
    assert chosen["gain_kept"] >= 0.9
    assert chosen["bytes"] > smaller[-1]["bytes"]
    assert ship("adapters", "-o", "out", "--bits", "16")["gain_kept"] == pytest.approx(1, abs=0.005)


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_files_that_keep_the_loss_and_not_the_task_fall_short(ship):
    for flags in ([], ["--no-generate"]):
        args = "adapters", "-o", "out", "--bits", "2", *flags
        keep = 0.9 * ship(*args, code=1)["loss_kept"]  # which varies with a machine's rounding
        result = ship(*args, "--keep", str(keep), code=1)
        assert result["score_kept"] < keep < result["loss_kept"]
        assert result["outcome"] == "falls_short"


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_reexporting_the_same_weights_updates_the_card_with_a_worse_outcome(ship):
    ship("adapters", "-o", "out")
    write_rows("other", test=[chat(f"{n}?", "Who knows") for n in range(30)])
    assert ship("adapters", "-o", "out", "--data", "other", code=1)["path"]
    assert "Verified" not in Path("out/README.md").read_text()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_fusing_at_the_base_bits_equals_mlx_lm_fuse_and_falls_short(ship):
    result = ship("adapters", "-o", "out", "--bits", "2", code=1)
    assert result["outcome"] == "falls_short"
    card = Path("out/README.md").read_text()
    assert "Falls short" in card
    assert f"**Result:** {round(26 * result['score'])} of 26 correct" in card  # not the adapter's
    Job("mlx_lm.fuse", ["--model", "model", "--adapter-path", "adapters/best"]).wait()
    ours, theirs = (mx.load(f"{name}/model.safetensors") for name in ("out", "fused_model"))
    assert ours.keys() == theirs.keys()
    assert all(mx.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.slow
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
def test_exports_each_kind_of_plain_mlx_lm_adapter(make, kind, flags, ship):
    write_plain_text()
    make("model")
    stock_lora(*FLAGS, "--learning-rate", "3e-4", "--fine-tune-type", kind)
    result = ship("adapters", "-o", "out", *flags.split())
    assert (
        0.9
        <= result["gain_kept"]
        == pytest.approx(compute_retained_gain("out", "adapters"), abs=0.005)
    )
    assert ship("adapters", "-o", "adapter")["gain_kept"] == 1
    assert compute_test_loss("model", "adapter") == compute_test_loss("model", "adapters")


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("flags", [[], ["--fuse"]])
def test_nothing_private_is_shipped(flags, cli):
    config = json.loads(Path("model/tokenizer_config.json").read_text())
    config["name_or_path"] = str(Path.cwd())
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    shown = cli("ship", Path("adapters").resolve(), "-o", "out", *flags)
    assert "Fill in: base_model" in shown
    for path in Path("out").iterdir():
        assert path.is_file()
        assert not path.is_symlink()
        assert path.stat().st_nlink == 1
        for private in (
            str(Path.cwd().parent),
            platform.node(),
            "private",
            "It says",
            "optimizer.",
        ):
            if len(private) >= 4:  # A very short host name could occur by chance.
                assert private.encode() not in path.read_bytes(), (path, private)
    card = Path("out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "mlx"
    assert "on 44 examples" in card
    assert "| Majority class |" in card
    assert Path("out/loss.png").exists()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_base_from_the_hub_is_named_and_a_title_stays_text(ship):
    cached = "hub/models--some--model/snapshots/1"
    shutil.copytree("model", cached)
    title = "<img src=x> [a](b) **c** `d` _e_ | f"
    ship("adapters", "-o", title, "--model", cached)
    _, metadata, text = Path(title, "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["base_model"] == "some/model"
    heading = MarkdownIt().parse(text)[1].children
    assert [(token.type, token.content) for token in heading] == [("text", title)]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_no_share_is_shown_of_a_gain_that_the_verdict_rejects(ship):
    lora(*FLAGS, "--learning-rate", "1e-3", "--adapter-path", "brief")
    assert ship("brief", "-o", "out", "--fuse", code=1)["outcome"] == "no_gain"
    assert ", keeps " not in Path("out/README.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_no_gain_fails_and_no_data_is_unverified(ship):
    lora(*FLAGS, "--learning-rate", "0", "--adapter-path", "frozen")
    result = ship("frozen", "-o", "out", "--fuse", code=1)
    assert result["outcome"] == "no_gain"
    assert result["gain_kept"] is None
    assert ship(".", "-o", "out")["outcome"] == "verified"  # the better of the two
    for split in ("test", "valid"):
        Path(f"data/{split}.jsonl").unlink()
    assert main(["ship", "adapters", "-o", "out"]) == 2  # It would replace the verified one.
    result = ship("adapters", "-o", "new", "--fuse")
    assert result["outcome"] == "unverified"
    assert result["gain_kept"] is None
    assert result["bits"] == 16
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
    monkeypatch.setattr(mlx_lm_fusing, "sanitize_exported_files", interrupt)
    assert main(["ship", "adapters", "-o", "out", "--fuse"]) == 130
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert main(["ship", "adapters", "-o", "out"]) == 2
    assert "needs about" in capsys.readouterr().err
    assert contents() == before
    Path("out/README.md").write_text(Path("out/README.md").read_text().replace("BASE_", "MY_"))
    for folder in ("out", "data"):
        assert main(["ship", "adapters", "-o", folder]) == 2
        assert "contains other files" in capsys.readouterr().err


@pytest.mark.usefixtures("_in_a_learned_project")
def test_export_never_replaces_its_own_inputs(ship, capsys):
    ship(".", "-o", "adapter")
    ship(".", "-o", "fused", "--bits", "8")  # The first export is not a candidate.
    for args in ("adapters -o fused --model fused", "adapter -o adapter --fuse --model model"):
        assert main(["ship", *args.split()]) == 2
        assert "which this export needs" in capsys.readouterr().err


def test_a_run_that_goes_on_training_is_shipped_as_it_was_at_one_step(ship, tiny_args, monkeypatch):
    write_plain_text()
    pause = "print('paused', flush=True); "
    pause += "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]"
    job = start_lora(*tiny_args, "--data", "data", "--iters", "40", setup=after_step(12, pause))
    job.wait_for("paused")
    shutil.copytree("adapters/best", "then")
    original_load = mlx_lm_models.utils.load

    def load_as_the_training_ends(*args, **kwargs):
        Path("go").touch()
        job.wait()
        return original_load(*args, **kwargs)

    monkeypatch.setattr(mlx_lm_models.utils, "load", load_as_the_training_ends)
    ship("adapters", "-o", "out")
    shipped, snapshot = (mx.load(f"{name}/adapters.safetensors") for name in ("out", "then"))
    assert shipped.keys() == snapshot.keys()
    assert all(mx.array_equal(shipped[name], snapshot[name]) for name in snapshot)
    assert "at step 9." in Path("out/README.md").read_text()
    assert find_runs()[0].best.step > 9


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_file_that_another_program_rewrites_meanwhile_is_refused(monkeypatch, capsys):
    original_load = mlx_lm_models.utils.load

    def load_as_it_saves(*args, **kwargs):
        shutil.copyfile("adapters/adapters.safetensors", "plain/adapters.safetensors")
        return original_load(*args, **kwargs)

    shutil.copytree("adapters/best", "plain")
    monkeypatch.setattr(mlx_lm_models.utils, "load", load_as_it_saves)
    assert main(["ship", "plain", "-o", "out"]) == 2
    assert not Path("out").exists()
    assert "has changed since" in capsys.readouterr().err


def resplit_data():
    """Swap 26 training rows with the test set, and return the former test rows."""
    train, test = (
        Path(f"data/{name}.jsonl").read_text().splitlines() for name in ("train", "test")
    )
    write_rows(train=train[26:] + test, test=train[:26])
    return test


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_trained_rows_moved_to_the_test_set_do_not_verify_an_export(ship):
    original = ship("adapters", "-o", "before")
    held_out = resplit_data()
    assert ship("adapters", "-o", "out")["outcome"] == "unverified"
    assert main(["eval", "adapters"]) == 2
    write_rows(test=Path("data/test.jsonl").read_text().splitlines() + held_out)
    result = ship("adapters", "-o", "out")
    assert result["examples"] == 26
    assert result["leaked"] == 26
    assert result["adapter_nll"] == original["adapter_nll"]
    assert "26 rows that leaked" in Path("out/README.md").read_text()


@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_run_with_no_record_of_its_rows_is_not_verified_on_changed_files(ship):
    next(Path().rglob("trained-rows.npz")).unlink()
    shutil.copytree("data", "kept")
    assert ship("adapters", "-o", "before")["outcome"] == "verified"
    resplit_data()
    assert ship("adapters", "-o", "out")["outcome"] == "unverified"
    assert main(["ship", "adapters", "-o", "out", "--data", "data/test.jsonl"]) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("change", ["chat template", "configuration", "nothing"])
def test_card_omits_stored_results_after_the_base_model_changes(change, cli, capsys, monkeypatch):
    Path("prompts.txt").write_text("Hello")
    cli("eval", "adapters", "--drift", "prompts.txt")
    if change != "nothing":
        change_base(change)
    main(["ship", "adapters", "-o", "out", "--json"])
    score = json.loads(capsys.readouterr().out)["score"]
    exact = compute_accuracy("model", "out")
    assert exact <= score + 1e-9 < exact + 0.3  # The scorer also finds a label among other words.
    assert ("KL divergence" in Path("out/README.md").read_text()) == (change == "nothing")
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    uncached = json.loads(cli("eval", "out", "--model", "model", "--data", "data", "--json"))
    assert score == uncached["results"][-1]["score"]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
@pytest.mark.parametrize("args", ["frozen", "adapters --bits 2"])
def test_failed_export_does_not_replace_a_verified_one(args, ship):
    lora(*FLAGS, "--learning-rate", "0", "--adapter-path", "frozen")
    ship("adapters", "-o", "out")
    before = {path: path.read_bytes() for path in Path().glob("[.o]*/*")}
    assert ship(*args.split(), "-o", "out", code=1)["path"] is None
    assert {path: path.read_bytes() for path in Path().glob("[.o]*/*")} == before


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_card_does_not_name_a_scorers_file(ship):
    Path("alicia.py").write_text("def score(answer, expected): return 7 * (answer == expected)")
    assert ship("adapters", "-o", "out", "--scorer", "alicia.py:score")["score"] > 6
    assert "alicia" not in Path("out/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("masking", [[], ["--mask-prompt"]])
def test_eval_scores_an_export_as_ship_did(masking, ship, cli, tiny):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    lora(*FLAGS, *masking, "--learning-rate", "1e-3", "--max-seq-length", "24")
    for flags in ([], ["--fuse"]):
        shipped = ship("adapters", "-o", "out", *flags, code=1)
        result = json.loads(cli("eval", "out", "--model", "model", "--data", "data", "--json"))
        base, ours = result["results"]
        assert [base["nll"], ours["nll"]] == pytest.approx([shipped["base_nll"], shipped["nll"]])


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_continued_training_inherits_the_record_of_trained_rows(ship):
    ship("adapters", "-o", "first")
    next(Path().rglob("trained-rows.npz")).unlink()  # as in a run of version 0.2
    rows = {name: Path(f"data/{name}.jsonl").read_text().splitlines() for name in ("train", "test")}
    write_rows("more", train=rows["test"], test=rows["train"][:26])
    for start in ("adapters/best", "first"):
        flags = ["--data", "more", "--resume-adapter-file", f"{start}/adapters.safetensors"]
        lora(*FLAGS, *flags, "--adapter-path", f"next/{Path(start).name}")
    assert ship("next/best", "-o", "a")["outcome"] == "unverified"
    assert ship("next/first", "-o", "b", code=1)["outcome"] == "no_gain"
    assert "training rows were not recorded" in Path("b/README.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_best_task_score_is_chosen_among_evaluated_checkpoints(cli):
    def step_shipped(weights, folder):
        return mlx_report.ship(weights, folder).as_json()["step"]

    flags = [*FLAGS, "--mask-prompt", "--learning-rate", "1e-3", "--adapter-path", "odd"]
    lora(*flags, "--iters", "200", "--steps-per-eval", "10", "--monitor", "epoch", "--mode", "min")
    assert step_shipped("odd", "early") == 10
    cli("eval", "odd", "--numbered")
    assert step_shipped("odd", "late") in (100, 200)
    assert step_shipped("odd/best", "named") == 10


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_a_fused_model_that_would_not_fit_the_memory_is_refused_at_once(ship, monkeypatch, capsys):
    size = Path("model-float/model.safetensors").stat().st_size
    monkeypatch.setattr(
        "mlx_report.export.exporter.get_memory_limit", lambda: MemoryLimit(0.9 * size, "ours")
    )
    assert main(["ship", "adapters", "-o", "out", "--dequantize"]) == 2
    (refusal,) = capsys.readouterr().err.splitlines()
    assert "not enough memory" in refusal
    assert ship("adapters", "-o", "out", "--fuse")["outcome"] == "verified"
