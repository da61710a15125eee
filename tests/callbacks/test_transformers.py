"""`TransformersCallback` on the real `Trainer`, with a classifier, where training goes wrong."""

import json
import math
import sys
from pathlib import Path

import pytest

from mlx_report import find_runs
from tests.support import readback
from tests.support.processes import run

pytestmark = pytest.mark.slow

# One process plays every case, each in its own folder, since importing torch takes seconds.
PROGRAM = """
import contextlib, json, logging, pathlib
import transformers
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from mlx_report import DivergenceGuard, EarlyStopping, Reporter, StopTraining, TransformersCallback

ROWS = [{"input_ids": [row % 7, row % 5, row % 3], "labels": row % 2} for row in range(48)]


class Interrupt(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise KeyboardInterrupt


def make_trainer(callback=None, validation=ROWS[32:], **settings):
    transformers.set_seed(0)
    config = BertConfig(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    defaults = dict(max_steps=6, logging_steps=1, eval_strategy="steps", eval_steps=2)
    defaults |= dict(save_steps=2, learning_rate=0.01, disable_tqdm=True, use_cpu=True)
    return Trainer(
        BertForSequenceClassification(config),
        TrainingArguments("checkpoints", **defaults | settings),
        train_dataset=ROWS[:32],
        eval_dataset=validation,
        callbacks=[callback or TransformersCallback(Reporter())],
    )


def train_until_interrupted(trainer):
    trainer.add_callback(Interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupt)


def save_history(trainer):
    pathlib.Path("history.json").write_text(json.dumps(trainer.state.log_history))


def case(function):
    pathlib.Path(function.__name__).mkdir()
    with contextlib.chdir(function.__name__):
        handler = logging.FileHandler("warnings.txt")
        logging.getLogger("mlx_report").addHandler(handler)
        function()
        logging.getLogger("mlx_report").removeHandler(handler)


@case
def caught():
    with Reporter("tensorboard") as reporter:
        train_until_interrupted(make_trainer(TransformersCallback(reporter)))


@case
def resumed():
    with Reporter() as reporter:
        train_until_interrupted(make_trainer(TransformersCallback(reporter)))
    trainer = make_trainer()
    trainer.train(resume_from_checkpoint=True)
    save_history(trainer)


@case
def retried():
    trainer = make_trainer()
    train_until_interrupted(trainer)
    trainer.train(resume_from_checkpoint=True)
    save_history(trainer)


@case
def restarted():
    trainer = make_trainer()
    train_until_interrupted(trainer)
    trainer.train()


@case
def branched():
    make_trainer().train()
    make_trainer(weight_decay=0.5).train(resume_from_checkpoint="checkpoints/checkpoint-2")


@case
def resumed_in_block():
    train_until_interrupted(make_trainer())
    with Reporter(log_dir="second") as reporter:
        make_trainer(TransformersCallback(reporter)).train(resume_from_checkpoint=True)


@case
def shared():
    callback = TransformersCallback(Reporter())
    for learning_rate in (0.01, 0.02):
        trainer = make_trainer(callback, learning_rate=learning_rate)
        trainer.evaluate()
        trainer.train()


@case
def several_sets():
    callback = TransformersCallback(Reporter(wrapped_callback=EarlyStopping(1, min_delta=100)))
    sets = {"a": ROWS[32:40], "b": ROWS[40:]}
    make_trainer(callback, sets, metric_for_best_model="b_loss").train()


@case
def diverged():
    callback = TransformersCallback(Reporter(wrapped_callback=DivergenceGuard()))
    with contextlib.suppress(StopTraining):
        make_trainer(callback, learning_rate=1e30).train()
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    (folder / "program.py").write_text(f"import os; os.chdir({str(folder)!r})\n{PROGRAM}")
    run(sys.executable, folder / "program.py")
    return folder


def list_runs(folder):
    return sorted(find_runs(folder), key=lambda stored: stored.started)


def list_steps(stored, key):
    return stored.series(key)[0].tolist()


def test_a_caught_exception_is_not_a_finish(cases):
    (stored,) = list_runs(cases / "caught")
    assert stored.status == "interrupted"


def test_trackers_that_are_already_open_get_the_trainers_settings(cases):
    assert readback.tensorboard_hparams(cases / "caught")["iters"] == 6


@pytest.mark.parametrize("case", ["resumed", "retried"])
def test_resuming_from_a_checkpoint_continues_its_run(cases, case):
    (stored,) = list_runs(cases / case)
    assert stored.status == "finished"
    history = json.loads(Path(cases, case, "history.json").read_text())
    for ours, theirs in {"train_loss": "loss", "val_loss": "eval_loss"}.items():
        expected = [(logs["step"], logs[theirs]) for logs in history if theirs in logs]
        assert readback.journal(stored)[ours] == expected


def test_training_again_after_an_exception_is_another_run(cases):
    first, second = list_runs(cases / "restarted")
    assert first.status == "interrupted"
    assert second.status == "finished"
    assert list_steps(second, "train_loss") == [1, 2, 3, 4, 5, 6]


def test_a_resume_with_other_settings_leaves_the_first_run_whole(cases):
    first, second = list_runs(cases / "branched")
    assert first.config["weight_decay"] == 0
    assert list_steps(first, "train_loss") == [1, 2, 3, 4, 5, 6]
    assert list_steps(second, "train_loss") == [3, 4, 5, 6]


def test_a_run_that_is_already_open_goes_on_from_the_checkpoints_step(cases):
    (stored,) = list_runs(cases / "resumed_in_block/second")
    assert stored.status == "finished"
    assert list_steps(stored, "train_loss") == [5, 6]


def test_the_next_trainers_first_evaluation_is_not_the_last_ones_final_score(cases):
    first, second = list_runs(cases / "shared")
    assert "final_loss" not in first.keys()
    assert list_steps(second, "val_loss") == [0, 2, 4, 6]


def test_early_stopping_follows_one_of_several_sets_without_a_warning(cases):
    (stored,) = list_runs(cases / "several_sets")
    assert list_steps(stored, "val_b_loss") == [2, 4]
    assert (cases / "several_sets/warnings.txt").read_text() == ""


def test_a_nan_loss_that_the_trainer_logs_as_zero_is_a_divergence(cases):
    (stored,) = list_runs(cases / "diverged")
    assert stored.status == "diverged"
    assert math.isnan(stored.series("train_loss")[1][-1])
