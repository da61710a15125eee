"""Importing notebooks, TensorBoard events and `trainer_state.json`, and importing twice."""

import json
import time
from importlib import import_module
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main

LOG = """Starting training..., iters: 40
Iter 1: Val loss 2.000, Val took 1.0s
Iter 10: Train loss 1.500, It/sec 1.000, Tokens/sec 90.000, Peak mem 4.000 GB
Iter 20: Val loss 1.000, Val took 1.0s
Iter 20: Train loss 1.250, It/sec 9.000, Tokens/sec 810.000, Peak mem 4.000 GB
Iter 20: Saved adapter weights to o t/adapters.safetensors and o t/0000020_adapters.safetensors.
Iter 30: Train loss nan, It/sec 1.000, Tokens/sec 90.000, Peak mem 4.000 GB
Iter 40: Val loss 1.010, Val took 1.0s
Iter 40: Train loss 1.000, It/sec 1.100, Tokens/sec 99.000, Peak mem 4.000 GB
Saved final weights to o t/adapters.safetensors.
Loading pretrained model
Test loss 1.200, Test ppl 3.320.
"""


def read_series(run, key):
    return dict(zip(*(column.tolist() for column in run.series(key)), strict=True))


@pytest.mark.parametrize("name", ["a.log", "a.ipynb"])
def test_a_log_or_a_notebook_keeps_its_saves_and_test_result(name, cli, caplog):
    pieces = [LOG[:70], LOG[70:].splitlines(keepends=True)]  # A stream can break anywhere.
    outputs = [{"output_type": "stream", "text": piece} for piece in pieces]
    cells = [{"source": ["Iter 5: Train loss 9.000"]}, {"source": [], "outputs": outputs}]
    Path(name).write_text(json.dumps({"cells": cells}) if name == "a.ipynb" else LOG)
    cli("import", name)
    (run,) = find_runs()
    assert run.status == "finished"
    assert read_series(run, "test_loss") == {40: 1.2}
    assert caplog.text == ""
    assert read_series(run, "tokens_per_second") == {10: 90, 30: 90, 40: 99}
    assert "Nearest save: o t/0000020_adapters.safetensors, one update later" in cli("show")


def test_importing_again_doubles_nothing_and_a_grown_log_extends_its_run(cli):
    Path("a.log").write_text(LOG[: LOG.index("Iter 30")])
    assert "crashed" in cli("import", "a.log")
    cli("label", ".", "--tag", "mine")
    for name in ("a.log", "copy.log"):
        Path(name).write_text(LOG)
    assert "extended" in cli("import", "a.log")
    assert "imported before" in cli("import", "copy.log")
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.summary.step == 40
    assert run.tags == ["mine"]
    Path("twice.log").write_text(LOG * 2)
    cli("import", "twice.log")
    assert len(find_runs()) == 2
    Path("rerun").mkdir()
    Path("rerun/a.log").write_text(LOG.split("Saved final")[0] + "Iter 50: Train loss 0.900\n")
    cli("import", "rerun/a.log")
    assert len(find_runs()) == 3


@pytest.mark.parametrize("held_out", ["validation", "eval", "dev"])
def test_folders_for_train_and_validation_are_one_run(held_out, cli):
    from tensorboardX import SummaryWriter

    for split, loss in {"train": 1, held_out: 2}.items():
        with SummaryWriter(f"keras/{split}") as writer:
            writer.add_scalar("epoch_loss", loss, 1)
    cli("import", "keras")
    (run,) = find_runs()
    assert run.summary.train_loss == 1
    assert run.best.value == 2


@pytest.mark.parametrize("folder", ["train", "test"])
def test_a_runs_folder_may_have_the_name_of_a_split(folder, cli):
    from tensorboardX import SummaryWriter

    with SummaryWriter(f"logs/{folder}") as writer:
        writer.add_scalar("val_loss", 2, 1)
        writer.add_scalar("loss", 1, 1)
    cli("import", "logs")
    (run,) = find_runs()
    assert run.summary.train_loss == 1
    assert run.best.key == "val_loss"
    assert run.best.value == 2


def test_tensorboard_events_keep_their_times(cli, caplog):
    from torch.utils.tensorboard import SummaryWriter

    for name, new_style in {"first": False, "second": True}.items():
        with SummaryWriter(f"cuda/{name}") as writer:
            writer.add_text("note", "no number")
            for step in (1, 2, 3):
                for tag, value in {"train/loss": 8 / step, "eval/loss": step + new_style}.items():
                    writer.add_scalar(tag, value, step, 1.7e9 + 60 * step, new_style=new_style)
    events = next(Path("cuda/second").iterdir())
    with events.open("ab") as file:
        file.write(b"torn")
    cli("import", "cuda")
    first, second = find_runs()
    assert first.name == "cuda-first"
    assert read_series(second, "eval/loss") == {1: 2, 2: 3, 3: 4}
    assert first.curve("train/loss").seconds.tolist() == [0, 60, 120]
    assert first.best.value == 1
    assert next(first.records()).time == 1.7e9 + 60
    assert "last 4 bytes" in caplog.text
    assert "imported before" in cli("import", events)


def test_a_trainer_state_can_be_compared_with_an_mlx_lm_log(cli):
    from transformers import TrainerState

    history = [
        {"loss": 2.0, "learning_rate": 1e-4, "epoch": 0.5, "step": 10},
        {"eval_loss": 0.5, "eval_runtime": 3.0, "step": 10},
        {"loss": 1.0, "step": 20},
        {"train_loss": 1.5, "train_runtime": 100.0, "total_flos": 1e9, "step": 20},
        {"eval_loss": 0.4, "step": 20},  # of the best weights, loaded again
    ]
    steps = {"global_step": 20, "max_steps": 20, "best_model_checkpoint": "out/checkpoint-10"}
    Path("out/checkpoint-20").mkdir(parents=True)
    TrainerState(log_history=history, **steps).save_to_json("out/checkpoint-20/trainer_state.json")
    cli("import", "out")
    (run,) = find_runs()
    assert read_series(run, "train_loss") == {10: 2, 20: 1}
    assert run.summary.seconds == pytest.approx(100)
    Path("mac.log").write_text(LOG)
    cli("import", "mac.log")
    shown = cli("compare")
    assert "Winner: out, validation loss 0.5" in shown
    assert "save: out/checkpoint-10" in shown


def import_trainer_state(cli, evaluations, **state):
    history = [{"step": 100 * index, **entry} for index, entry in enumerate(evaluations)]
    last = history[-1]["step"]
    state |= {"log_history": history, "global_step": last, "max_steps": last}
    Path("trainer_state.json").write_text(json.dumps(state))
    cli("import", "trainer_state.json")
    return json.loads(cli("show", "--json"))


@pytest.mark.parametrize(("name", "sign"), [("wer", 1), ("own", 1), ("own", -1)])
def test_the_trainers_best_metric_chooses_the_best_step(name, sign, cli):
    scores = enumerate([36, 34, 31.5, 31.7], 1)
    evaluations = [{"eval_loss": loss, f"eval_{name}": sign * score} for loss, score in scores]
    import_trainer_state(cli, evaluations)
    best = {"best_metric": sign * 31.5, "best_model_checkpoint": "out/checkpoint-200"}
    shown = import_trainer_state(cli, evaluations, **best)
    assert shown["best"]["key"] == f"val_{name}"
    assert shown["best"]["step"] == 200
    assert shown["nearest_save"]["path"] == "out/checkpoint-200"
    assert len(find_runs()) == 1


def test_the_losses_of_several_evaluation_sets_are_averaged(cli):
    losses = [(1, 6, 8), (2, 3, 4), (3, 1, 2)]
    shown = import_trainer_state(
        cli, [{f"eval_{s}_loss": v for s, v in zip("abc", row, strict=True)} for row in losses]
    )
    assert shown["best"]["step"] == 200
    assert shown["best"]["value"] == 2
    assert not any(finding["alarm"] for finding in shown["findings"])


def test_weights_beside_the_state_are_of_its_last_step(cli):
    evaluations = [{"eval_loss": loss} for loss in (3, 2, 1)]
    assert import_trainer_state(cli, evaluations)["nearest_save"] is None
    Path("adapter_model.safetensors").touch()
    assert import_trainer_state(cli, evaluations)["nearest_save"] == {"step": 200, "path": "."}


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("", [("finished", 1.4)]),
        ("ValueError: no\n", [("finished",), ("finished", 1.4)]),
        ("[METAL] Insufficient Memory\n", [("finished",), ("crashed",), ("finished", 1.4)]),
    ],
)
def test_a_test_is_not_given_to_a_training_across_a_failure(between, expected, cli, caplog):
    start = "Loading pretrained model\n"
    training = LOG[: LOG.index("Test loss")]
    Path("a.log").write_text(f"{training}{start}{between}{start}Test loss 1.400, Test ppl 4.055.")
    cli("import", "a.log")
    outcomes = [(run.status, *read_series(run, "test_loss").values()) for run in find_runs()]
    assert outcomes == expected
    assert ("ValueError: no" in caplog.text) == ("ValueError" in between)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"log_history": [{"loss": 1, "st', "not valid JSON"),
        ('{"log_history": [{"loss": 1}]}', "is damaged"),
        ('{"log_history": [{"loss": 1, "step": -1}]}', "has a step outside the range"),
        ('{"log_history": [{"loss": 1, "step": "x"}]}', "log_history[0].step"),
        ('{"log_history": [{"loss": "2.5", "epoch": 1, "step": 1}]}', "log_history[0].loss"),
        ('{"cells": []}', "no training report"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(text, cause, capsys):
    Path("a.json").write_text(text)
    assert main(["import", "a.json"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


def test_weights_beside_a_state_are_found_if_its_steps_have_a_decimal_point(cli):
    state = {"global_step": 20.0, "log_history": [{"eval_loss": 1, "step": 20.0}]}
    Path("trainer_state.json").write_text(json.dumps(state))
    Path("model.safetensors").touch()
    cli("import", "trainer_state.json")
    assert json.loads(cli("show", "--json"))["nearest_save"] == {"step": 20, "path": "."}


def test_a_digit_in_the_name_of_the_weights_is_no_step(cli):
    Path("a.log").write_text(LOG.replace("o t/adapters.safetensors.", "qwen3_8b.safetensors."))
    cli("import", "a.log")
    assert find_runs()[0].environment["saved"]["40"] == "qwen3_8b.safetensors"


OUT_OF_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory\n"
CRASHED = LOG[: LOG.index("Iter 10")] + OUT_OF_MEMORY
BEFORE_A_REPORT = "Starting training..., iters: 40\n" + OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        (LOG, CRASHED, "a.log"),
        (CRASHED, LOG, "a.log"),
        (LOG[: LOG.index("Iter 10")], LOG.replace("iters: 40", "iters: 50"), "a.log"),
        (BEFORE_A_REPORT, BEFORE_A_REPORT, "b.log"),
        (LOG, LOG.replace("Saved final", "OSError: no"), "b.log"),
    ],
    ids=["shorter", "after a crash", "other settings", "no results", "another ending"],
)
def test_another_job_that_begins_the_same_is_another_run(first, second, name, cli):
    Path("a.log").write_text(first)
    cli("import", "a.log")
    journal = find_runs()[0].path / "journal-0.jsonl"
    before = journal.read_bytes()
    Path(name).write_text(second)
    for _ in range(2):
        cli("import", name)
        assert len(find_runs()) == 2
        assert journal.read_bytes() == before


def test_purged_events_are_dropped(cli):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs") as writer:
        for step, loss in {10: 3, 20: 2, 30: 0.5}.items():
            writer.add_scalar("val_loss", loss, step)
    cli("import", "logs")
    time.sleep(1)  # Files are in the order of their names, which have whole seconds.
    with SummaryWriter("logs", purge_step=11) as writer:
        writer.add_scalar("val_loss", 2.5, 20)
    cli("import", "logs")
    assert [read_series(run, "val_loss") for run in find_runs()] == [{10: 3, 20: 2.5}]


@pytest.mark.parametrize(("best", "tested"), [(None, True), (30, True), (10, False)])
def test_what_a_trainer_measures_after_its_end_replaces_nothing(best, tested, cli, caplog):
    history = [{"step": 10 * n, f"eval_{name}_loss": n} for n in (1, 2, 3) for name in "ab"]
    late = [{"train_loss": 1}, {"eval_a_loss": 1}, {"eval_b_loss": 1}, {"test_loss": 4}]
    state = {"log_history": history + [{"step": 30, **entry} for entry in late]}
    state["best_model_checkpoint"] = f"out/checkpoint-{best}" if best else None
    Path("trainer_state.json").write_text(json.dumps(state))
    cli("import", "trainer_state.json")
    (run,) = find_runs()
    assert read_series(run, "val_mean_loss") == {10: 1, 20: 2, 30: 3}
    assert ("test_loss" in list(run.keys())) == tested
    assert ("test_loss" in caplog.text) == (not tested)


def test_a_trainers_folder_that_was_used_twice_has_two_runs(cli):
    for folder, loss, last in [("checkpoint-20", 9, 20), ("checkpoint-500", 9, 500), ("", 1, 30)]:
        history = [{"step": step, "loss": loss} for step in range(10, last + 1, 10)]
        Path("out", folder).mkdir(parents=True, exist_ok=True)
        Path("out", folder, "trainer_state.json").write_text(json.dumps({"log_history": history}))
    Path("out/model.safetensors").touch()  # Either run may have written it.
    Path("out/checkpoint-5").mkdir()
    cli("import", "out")
    outcomes = {
        (r.summary.step, r.summary.train_loss, *r.environment["saved"]) for r in find_runs()
    }
    assert outcomes == {(500, 9, "20", "500"), (30, 1)}


def test_a_tag_that_two_splits_share_is_two_curves(cli):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs") as writer:
        writer.add_scalars("train_val_loss", {"train": 1, "val": 2}, 1)
    cli("import", "logs")
    (run,) = find_runs()
    assert run.summary.train_loss == 1
    assert run.best.value == 2


def test_a_longer_run_beside_one_that_was_imported_does_not_replace_it(cli):
    from tensorboardX import SummaryWriter

    for steps in (2, 10):
        with SummaryWriter(f"logs/{steps}") as writer:
            for step in range(1, steps + 1):
                writer.add_scalar("loss", 1 / step, step)
        cli("import", "logs")
    assert {run.name: run.summary.step for run in find_runs()} == {"logs": 2, "logs-10": 10}


def test_a_trainer_that_is_resumed_for_more_steps_stays_one_run(cli):
    for count in (2, 4):
        import_trainer_state(cli, [{"eval_loss": 9 - index} for index in range(count)])
    assert [run.summary.step for run in find_runs()] == [300]


@pytest.mark.parametrize("package", ["tensorboardX", "torch.utils.tensorboard"])
@pytest.mark.parametrize(
    ("tag", "train", "validation"),
    [
        ("loss", "train", "val"),
        ("loss", "train_loss", "val_loss"),
        ("Both losses", "Training", "Validation"),
        ("Training vs. Validation Loss", "Training", "Validation"),
        ("data/loss", "train", "val"),
        ("curves", "train/loss", "eval/loss"),
    ],
)
def test_add_scalars_belongs_to_its_writers_run(package, tag, train, validation, cli):
    for scale in (1, 2):
        with import_module(package).SummaryWriter(f"logs/{scale}") as writer:
            for step, loss in enumerate([4, 2, 3]):
                writer.add_scalar("lr", 1, step)
                writer.add_scalars(tag, {train: scale, validation: scale * loss}, step)
                writer.add_scalars("norms", {"encoder": 5, "decoder": 6}, step)
    cli("import", "logs")
    runs = {run.name: run for run in find_runs()}
    assert {name: run.best.value for name, run in runs.items()} == {"logs-1": 2, "logs-2": 4}
    assert runs["logs-2"].summary.train_loss == 2
    assert read_series(runs["logs-2"], "norms/decoder") == {0: 6, 1: 6, 2: 6}
    assert len(runs["logs-2"].keys()) == 5


def test_add_scalars_curves_with_one_name_stay_apart(cli):
    from tensorboardX import SummaryWriter

    with SummaryWriter("logs") as writer:
        writer.add_scalars("generator/loss", {"train": 1}, 1)
        writer.add_scalars("critic/loss", {"train": 2}, 1)
    with SummaryWriter("logs/another_run") as writer:
        writer.add_scalar("loss", 3, 1)
    cli("import", "logs")
    values = [{key: read_series(run, key)[1] for key in run.keys()} for run in find_runs()]
    assert sorted(values, key=len) == [
        {"loss": 3},
        {"train/generator/loss": 1, "train/critic/loss": 2},
    ]


@pytest.mark.parametrize("are_sets", [False, True])
def test_only_losses_of_separate_sets_are_averaged(are_sets, cli, caplog):
    from tensorboardX import SummaryWriter

    with SummaryWriter("logs") as writer:
        for step, losses in enumerate([(9, 1), (5, 2), (2, 14)]):
            for name, loss in zip("ab", losses, strict=True):
                writer.add_scalar(f"eval/{name}_loss", loss, step)
                if are_sets:
                    writer.add_scalar(f"eval/{name}_runtime", 1, step)
    cli("import", "logs")
    (run,) = find_runs()
    assert read_series(run, "val_mean_loss") == ({0: 5, 1: 3.5, 2: 8} if are_sets else {})
    assert run.best.step == (1 if are_sets else 2)
    assert ("eval/b_loss" in caplog.text) is not are_sets


def test_losses_of_one_set_are_not_averaged_and_a_stale_mean_is_removed(cli):
    evaluations = [{"eval_recon_loss": 2, "eval_kl_loss": 4}]
    assert import_trainer_state(cli, evaluations)["best"]["key"] == "val_mean_loss"
    evaluations[0]["eval_runtime"] = 1
    assert import_trainer_state(cli, evaluations)["best"]["key"] == "val_recon_loss"
    assert len(find_runs()) == 1
