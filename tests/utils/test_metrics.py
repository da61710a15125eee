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
def test_the_mode_is_inferred_from_common_names(keys, mode):
    assert {key: infer_mode(key) for key in keys.split()} == dict.fromkeys(keys.split(), mode)


def test_losses_are_found_under_common_names():
    keys = ["kl_loss", "loss", "eval/loss", "test_loss"]
    assert find_loss_key(keys, "train") == "loss"
    assert find_loss_key(keys, "validation") == "eval/loss"
    assert find_loss_key([*keys, "train/loss"], "train") == "train/loss"
    assert find_loss_key(["avg_val_loss", "val_loss"], "validation") == "val_loss"
    assert find_loss_key(["kl_loss"], "train") is None


def test_validation_loss_is_the_first_monitor_candidate_and_test_metrics_are_last():
    keys = ["train_acc", "test_acc", "val_acc", "val_time", "val_loss"]
    candidates = find_monitor_candidates(keys)
    assert [candidate.key for candidate in candidates] == ["val_loss", "val_acc", "test_acc"]


@pytest.mark.parametrize(("mode", "worse", "better"), [("min", 2, 1), ("max", 1, 2)])
def test_only_a_better_finite_value_is_an_improvement(mode, worse, better):
    metric = MonitoredMetric("x", mode)
    assert metric.improves(better, worse)
    assert metric.improves(worse, None)
    assert not metric.improves(better, better)
    assert not metric.improves(better, worse, min_delta=1)
    assert not any(metric.improves(value, None) for value in (math.nan, math.inf, -math.inf))


@pytest.mark.parametrize(
    ("monitor", "mode", "cause"),
    [("score", None, 'mode="min" or "max"'), ("acc", "up", "'up'"), (None, "max", "monitor")],
)
def test_an_invalid_monitor_or_mode_is_rejected(monitor, mode, cause):
    with pytest.raises(ValueError, match=cause):
        MonitoredMetric.from_arguments(monitor, mode)
