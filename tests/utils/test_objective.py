import math

import pytest

from mlx_report.utils.metrics import (
    MonitoredMetric,
    find_loss_key,
    find_monitor_candidates,
    infer_mode,
)


@pytest.mark.parametrize(
    ("keys", "mode"),
    [
        ("loss val_loss eval/loss Loss/val valLoss val_loss_epoch top1_error test_ppl", "min"),
        ("val/acc test_acc eval_accuracy val_top1 val_f1 f1_macro val_reward_mean", "max"),
        ("loss_scale val_time reward_std val_rejected_reward score kl lr 猫", None),
    ],
)
def test_usual_names_tell_the_direction(keys, mode):
    assert {key: infer_mode(key) for key in keys.split()} == dict.fromkeys(keys.split(), mode)


def test_the_losses_are_found_under_their_usual_names():
    keys = ["kl_loss", "loss", "eval/loss", "test_loss"]
    assert (find_loss_key(keys, "train"), find_loss_key(keys, "validation")) == (
        "loss",
        "eval/loss",
    )
    assert find_loss_key([*keys, "train/loss"], "train") == "train/loss"
    assert find_loss_key(["avg_val_loss", "val_loss"], "validation") == "val_loss"
    assert find_loss_key(["kl_loss"], "train") is None


def test_a_validation_loss_is_the_likeliest_objective_and_a_test_the_least():
    keys = ["train_acc", "test_acc", "val_acc", "val_time", "val_loss"]
    assert [each.key for each in find_monitor_candidates(keys)] == [
        "val_loss",
        "val_acc",
        "test_acc",
    ]


@pytest.mark.parametrize(("mode", "worse", "better"), [("min", 2, 1), ("max", 1, 2)])
def test_what_improves(mode, worse, better):
    objective = MonitoredMetric("x", mode)
    assert objective.improves(better, worse) and objective.improves(worse, None)
    assert not objective.improves(better, better)
    assert not objective.improves(better, worse, min_delta=1)
    assert not any(objective.improves(v, None) for v in (math.nan, math.inf, -math.inf))


@pytest.mark.parametrize(
    ("monitor", "mode", "cause"),
    [("score", None, 'mode="min" or "max"'), ("acc", "up", "'up'"), (None, "max", "monitor")],
)
def test_an_unclear_objective_is_refused(monitor, mode, cause):
    with pytest.raises(ValueError, match=cause):
        MonitoredMetric.from_arguments(monitor, mode)
