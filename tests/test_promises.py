"""What a release promises. Add to these. A change needs its upgrade step in the changelog."""

import inspect
import json
import math
import re
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_report
from mlx_report import Run
from mlx_report.cli import main
from mlx_report.cli.parser import LAUNCHERS, build_parser
from tests.support.processes import Job, lora

HERE = Path(__file__).parent


def signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<built-in function (\w+)>", r"\1", str(inspect.Signature(bare)))


def interface(excluded=()):
    """Yield a line for each exported name, each public member, and each command's flags."""
    from mlx_report.cli import check
    from mlx_report.cli.launchers import load_trainer

    for name in mlx_report.__all__:
        value = getattr(mlx_report, name)
        is_protocol = getattr(value, "_is_protocol", False)
        has_signature = (
            getattr(value, "__module__", "").startswith("mlx_report") and not is_protocol
        )
        yield name + (signature(value) if has_signature and name != "UsageError" else "")
        for member in dir(value) if inspect.isclass(value) else ():
            owner = next(kind for kind in value.__mro__ if member in vars(kind))
            inherited = owner is not value and getattr(mlx_report, owner.__name__, None) is owner
            if owner.__module__.startswith("mlx_report") and member[0] != "_" and not inherited:
                attribute = getattr(value, member)
                yield f"{name}.{member}{signature(attribute) if callable(attribute) else ''}"
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        if command in excluded:
            continue
        if command in LAUNCHERS:
            flags = load_trainer(command).flags
        elif command == "check":
            flags = check.FLAGS
        else:
            flags = parser._option_string_actions.keys() - {"-h", "--help"}
        for flag in flags:
            yield f"mlx_report {command} {flag}"


@pytest.mark.parametrize(
    "excluded", [("vlm", "lm-lora"), pytest.param((), marks=pytest.mark.external)]
)
def test_the_exported_names_signatures_and_flags(excluded):
    prefixes = tuple(f"mlx_report {command} " for command in excluded)
    pinned = (HERE / "interface.txt").read_text().splitlines()
    assert sorted(interface(excluded)) == [line for line in pinned if not line.startswith(prefixes)]


def test_a_run_of_format_1_opens_whole():
    run = Run(HERE / ".format_1")  # Hidden, or `mlx_report runs` in a clone would list it.
    assert (run.id, run.name, run.project) == ("20261225-065117-156024f54a", "two ranks 猫", "demo")
    assert (run.status, run.reason, run.ranks, run.world_size) == ("finished", None, [0, 1], 2)
    assert run.config == {"learning_rate": 1e-3, "lora": {"rank": 8}, "hf_token": "***"}
    assert run.environment == {
        "command": ["train.py"],
        "chip": "arm64",
        "versions": {"mlx": "0.32.5"},
    }
    assert (run.summary.step, run.summary.train_loss, run.summary.peak_memory) == (4, 2.0, 1.5)
    assert (run.best.step, run.best.val_loss, run.best.path) == (2, 2.75, run.path / "best")
    assert mx.load(str(run.best.path / "adapters.safetensors"))["weight"].tolist() == [[1, 2]]

    for rank in run.ranks:
        expected = {
            "system/free_memory": [[0], [12.5]],
            "train_loss": [[1, 2, 3, 4], [3.0, 2.5, 2.25, 2.0]],
            "tokens_per_second": [[1, 2, 3, 4], [100 + rank] * 4],
            "peak_memory": [[1, 2, 3, 4], [1.5] * 4],
            "val_loss": [[2, 4], [2.75, 2.875]],
            "odd/0": [[2], [math.nan]],
            "odd/1": [[2], [math.inf]],
            "odd/2": [[2], [-math.inf]],
            "tokens": [[2], [2**53]],
        }
        np.testing.assert_equal({key: run.series(key, rank) for key in run.keys(rank)}, expected)
    losses = [r.values["train_loss"] for r in run.records() if "train_loss" in r.values]
    assert losses == [3.0, 2.5, 2.25, 9.0, 2.0]

    media = {key: dict(run.media(key)) for key in run.media_keys()}
    assert {key: list(by_step) for key, by_step in media.items()} == {
        key: [2] for key in ("text", "histogram", "image", "video")
    }
    text, histogram, image, video = (by_step[2] for by_step in media.values())
    assert (text.text, histogram.counts, histogram.edges) == ("héllo\n", [1, 3], [0, 1, 2])
    assert (np.asarray(image.open()).tolist(), image.caption) == ([[0, 255]], "two pixels")
    assert (video.open().n_frames, video.open().info["duration"]) == (2, 500)


def test_a_run_with_scores_labels_tables_and_audio_opens_whole(cli):
    run = Run(HERE / ".format_1_scored")
    assert (run.name, run.tags, run.note, run.best.step) == ("kept", ["night", "best"], "why", 4)
    shown = json.loads(cli("show", run.path, "--json"))
    verdict = shown["verdict"]
    evaluation = shown["evaluation"]
    assert (verdict["outcome"], verdict["examples"]) == ("better", 4)
    assert [verdict["start"], verdict["best"]] == pytest.approx([8.495090, 6.575173])
    assert [evaluation["loss"]["best"], evaluation["drift"]] == pytest.approx([6.552032, 0.254554])
    assert (evaluation["task"]["outcome"], evaluation["task"]["examples"]) == ("tie", 4)
    assert list(run.journals.history().saved) == [2, 4]
    (_, table), (_, audio) = (next(run.media(key)) for key in ("table", "audio"))
    assert (table.columns, table.rows, table.heat_map) == (["x", "y"], [["a", 1]], True)
    assert (audio.sample_rate, audio.caption, audio.data[-4:]) == (8000, "three", b"\1\0\xff\xff")


JSON_FIELDS = {
    "runs": "id name project tags note path status reason started step seconds train_loss bytes "
    "tokens_per_second iterations_per_second peak_memory objective best settings best.key "
    "best.value best.step best.path best.val_loss objective.key objective.mode",
    "show": "metrics findings ranks keys config environment nearest_save evaluation.loss "
    "final_verdict evaluations "
    "evaluation.task evaluation.drift evaluation.step verdict.outcome verdict.examples "
    "verdict.start verdict.best verdict.interval verdict.leaked verdict.step verdict.too_few "
    "verdict.against verdict.controls.name verdict.controls.value verdict.controls.outcome "
    "verdict.controls.interval",
    "compare": "outcome interval examples rival examples_to_settle seed_groups winner runs "
    "differences warnings settings",
    "clean": "deleted bytes items",
    "check --model model --data data": "problems splits fitting_length example written "
    "left_out replay copy_problems single_facts",
    "check --model model --data data --num-layers 1 --fit": "fit.peak_memory fit.fits "
    "fit.seconds_per_step",
    "eval .": "data examples results.name results.path results.step results.base results.nll "
    "results.accuracy results.bits_per_byte results.score results.unfinished results.drift "
    "results.outcome results.interval results.nll_interval results.leaked results.answers "
    "results.against results.controls scorer results.answer_loss results.conclusion "
    "results.groups results.unscored results.by_loss results.findings results.general "
    "results.regression",
    "eval . --split train": "examples reproduced suspects results",
    "ship . -o out": "path outcome gain_kept bits bytes nll base_nll adapter_nll interval "
    "examples tried score adapter_score general regression score_kept loss_kept training_fit",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", JSON_FIELDS)
def test_the_json_fields(command, capsys, tiny):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    shutil.copytree(HERE / ".format_1_scored", "adapters/runs/1")
    assert main([*command.split(), "--json"]) == command.startswith("ship")  # It has no gain.
    printed = json.loads(capsys.readouterr().out)
    for field in JSON_FIELDS[command].split():
        value = printed
        for name in field.split("."):
            value = value[0] if isinstance(value, list) else value
            assert name in value, field
            value = value[name]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_json_fields_that_say_what_broke(cli):
    flags = "--model model --data data --train --num-layers 2 --iters 2 --adapter-path untrained"
    lora(*flags.split(), "--mask-prompt")
    command = "eval adapters untrained --regression data/valid.jsonl --json"
    _, first, second = json.loads(cli(*command.split()))["results"]
    assert first["groups"][0].keys() >= {"name", "examples", "score", "correct", "is_weak"}
    assert second["changes"].keys() >= {"fixed", "broken", "interval", "outcome", "groups"}
    for name in ("general", "regression"):
        assert first[name].keys() >= {"examples", "score", "base_score", "outcome", "interval"}

    train = Path("data/train.jsonl")
    train.write_text(train.read_text().replace("It says moo.", "It says hoot.", 1))
    suspect = json.loads(cli("eval", "adapters", "--split", "train", "--json"))["suspects"][0]
    assert suspect.keys() >= {"file", "line", "prompt", "expected", "answer", "loss"}


@pytest.mark.parametrize("how", ["--resume", "resume"])
def test_a_checkpoint_of_version_0_1_resumes_where_it_was(how, tiny):
    shutil.copytree(HERE / ".checkpoint_0_1", "adapters", symlinks=True)
    shutil.copytree(HERE / ".checkpoint_0_1_data", "data")
    shutil.copytree(tiny / "model", "model")
    (before,) = mlx_report.find_runs()
    settings = {k: v for k, v in before.config.items() if k != "data_fingerprint"}
    Path("c.yaml").write_text(json.dumps(settings))
    flags = ["-c", "c.yaml"]
    plain = {"MLX_DISABLE_COMPILE": "1"}
    lora(*flags, "--adapter-path", "whole", "--stock-validation", **plain)
    words = ["resume", "adapters"] if how == "resume" else ["lora", *flags, "--resume"]
    assert "from step 18" in Job("mlx_report.cli", words, **plain).wait().output

    (run,) = mlx_report.find_runs("adapters")
    (whole,) = mlx_report.find_runs("whole")
    # Close and not equal, since the first steps were done on another processor.
    for key in ("train_loss", "val_loss", "learning_rate", "trained_tokens"):
        np.testing.assert_allclose(run.series(key), whole.series(key), rtol=1e-5)
    for folder in (".", "best"):
        ours, theirs = (
            mx.load(f"{d}/{folder}/adapters.safetensors") for d in ("adapters", "whole")
        )
        assert all(mx.allclose(ours[name], theirs[name], atol=1e-5) for name in theirs)
    assert not Path("adapters/best").is_symlink()


@pytest.fixture
def run_of_version_0_2(tiny):
    shutil.copytree(HERE / ".checkpoint_0_2", "adapters")
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    return mlx_report.find_runs()[0]


def test_a_run_of_version_0_2_opens_with_the_figures_that_it_printed(run_of_version_0_2, cli):
    shown = json.loads(cli("show", "--json"))
    verdict = shown["verdict"]
    loss = shown["evaluation"]["loss"]
    task = shown["evaluation"]["task"]
    assert [verdict["start"], verdict["best"]] == pytest.approx([8.185746, 7.206934])
    assert [loss["start"], loss["best"]] == pytest.approx([8.348624, 7.436500])
    assert loss["interval"] == pytest.approx([-1.122202, -0.774338])
    assert (task["outcome"], task["examples"], shown["best"]["key"]) == ("tie", 8, "val_loss")
    assert shown["best"]["value"] == pytest.approx(7.421449)
    assert run_of_version_0_2.best.path


def test_a_checkpoint_of_version_0_2_resumes_on_its_own_base_alone(run_of_version_0_2, cli):
    plain = {"MLX_DISABLE_COMPILE": "1"}
    weights = Path("model/model.safetensors")
    before = weights.read_bytes()
    weights.write_bytes(before[:-64] + bytes(64))
    Job("mlx_report.cli", ["resume", "adapters", "--iters", "6"], **plain).wait(2)
    weights.write_bytes(before)
    settings = {k: v for k, v in run_of_version_0_2.config.items() if k != "data_fingerprint"}
    Path("c.yaml").write_text(json.dumps(settings))
    lora("-c", "c.yaml", "--adapter-path", "whole", "--iters", "6", **plain)
    assert json.loads(cli("compare", "--json"))["outcome"] in ("win", "tie")
    Job("mlx_report.cli", ["resume", "adapters", "--iters", "6"], **plain).wait()
    ours, theirs = (mx.load(f"{name}/adapters.safetensors") for name in ("adapters", "whole"))
    assert all(mx.allclose(ours[name], theirs[name], atol=1e-5) for name in theirs)


RELEASE_0_3 = HERE / ".release_0_3"


def assert_contains(actual, pinned, where="show"):
    """Check every pinned value. A later release may add keys."""
    if isinstance(pinned, dict):
        for key, value in pinned.items():
            assert key in actual, f"{where}.{key}"
            assert_contains(actual[key], value, f"{where}.{key}")
    elif isinstance(pinned, list):
        assert len(actual) == len(pinned), where
        for index, value in enumerate(pinned):
            assert_contains(actual[index], value, f"{where}[{index}]")
    elif isinstance(pinned, float):
        assert actual == pytest.approx(pinned, rel=1e-9), where
    else:
        assert actual == pinned, where


@pytest.mark.parametrize(
    "name", ["labels", "free_text", "dpo", "grpo", "vision", "own_loop", "checkpoint"]
)
def test_a_run_of_version_0_3_shows_the_values_that_it_showed(name, cli):
    shutil.copytree(RELEASE_0_3 / name, name)
    text = (RELEASE_0_3 / f"{name}.json").read_text()
    pinned = json.loads(text.replace("answers right", "answer accuracy"))  # a table's heading
    if name == "free_text":  # A model that ignores its input is no longer told to train longer.
        pinned["findings"] = pinned["findings"][:1]
    if name == "own_loop":  # It has no baseline but its own start; see the changelog.
        pinned["verdict"]["outcome"] = "improved"
    assert_contains(json.loads(cli("show", name, "--json")), pinned)


def test_a_checkpoint_of_version_0_3_resumes_where_it_was(tiny):
    shutil.copytree(RELEASE_0_3 / "checkpoint", "checkpoint")
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    (interrupted,) = mlx_report.find_runs()
    settings = dict(interrupted.config)
    del settings["data_fingerprint"]
    Path("c.yaml").write_text(json.dumps(settings))
    lora("-c", "c.yaml", "--adapter-path", "whole", MLX_DISABLE_COMPILE="1")
    Job("mlx_report.cli", ["resume", "checkpoint"], MLX_DISABLE_COMPILE="1").wait()

    (resumed,) = mlx_report.find_runs("checkpoint")
    (whole,) = mlx_report.find_runs("whole")
    assert resumed.id == interrupted.id
    # Close and not equal, since the first steps were done on another processor.
    for key in ("train_loss", "val_loss", "val_answer_loss"):
        np.testing.assert_allclose(resumed.series(key), whole.series(key), rtol=1e-4)
    resumed_weights = mx.load("checkpoint/adapters.safetensors")
    for name, array in mx.load("whole/adapters.safetensors").items():
        assert mx.allclose(resumed_weights[name], array, atol=1e-4), name
    assert [control.name for control in resumed.verdict.controls] == ["base", "prompted", "blind"]
