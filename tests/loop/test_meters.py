import math
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlx_report import AverageMeter, DurationMeter, IterationMeter, RunningMeter, ThroughputMeter

KINDS = st.sampled_from([float, np.float32, mx.array, torch.tensor, lambda x: mx.array([x]) * 1])
VALUES = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)
METERS = [AverageMeter, RunningMeter, DurationMeter, IterationMeter, ThroughputMeter]


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@given(st.lists(st.tuples(VALUES, st.integers(1, 999), KINDS), min_size=1, max_size=150))
def test_the_average_is_the_weighted_mean(updates):
    meter = AverageMeter("x")
    for value, n, kind in updates:
        meter.update(kind(value), kind(float(n)))
    values, weights, _ = zip(*updates, strict=True)
    assert (
        meter.avg == meter.compute() == pytest.approx(np.average(values, weights=weights), abs=1e-6)
    )
    assert (meter.val, meter.count) == (values[-1], sum(weights))


@given(st.lists(VALUES, min_size=1, max_size=150), st.integers(1, 100), KINDS)
def test_the_running_mean_is_of_the_last_values(values, window, kind):
    meter = RunningMeter("x", window)
    for value in values:
        meter.update(kind(value))
    assert meter.compute() == pytest.approx(np.mean(values[-window:]), abs=1e-6)


@pytest.mark.parametrize("kind", METERS)
def test_an_empty_meter_reads_nan(kind):
    meter = kind("x")
    assert math.isnan(meter.compute()) and str(meter).startswith("x: ")
    meter.update(mx.array(2))
    assert meter.compute() > 0
    meter.reset()
    assert math.isnan(meter.compute())


def test_how_meters_print():
    loss, epoch, time = (
        AverageMeter("loss", ":.2f"),
        IterationMeter("epoch", 10),
        DurationMeter("t"),
    )
    loss.update(0.7)
    loss.update(0.52)
    epoch.update(mx.array(3))
    time.update(3725)
    assert [*map(str, (loss, epoch, time))] == ["loss: 0.52 (0.61)", "epoch: 3/10", "t: 1h 02m"]


def test_sums_are_in_double_precision_and_memory_stays_flat():
    meter, two = AverageMeter("x"), mx.array(2.0, mx.bfloat16)
    tracemalloc.start()
    for _ in range(100_000):
        meter.update(two)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (meter.avg, meter.sum) == (2.0, 200_000.0)
    assert held < 100_000


def test_a_pending_value_does_not_pin_its_graph():
    meter, before = AverageMeter("x"), mx.get_active_memory()
    for _ in range(50):
        megabyte = mx.ones(2**18) * 2
        mx.eval(megabyte)
        meter.update(megabyte.mean())
    mx.synchronize()
    assert mx.get_active_memory() - before < 5 * 2**20


def test_update_does_not_read_and_takes_a_snapshot():
    class Unready(mx.array):
        def tolist(self):
            pytest.fail("it waited for the device")

        item = __float__ = tolist

    meter, value = AverageMeter("x"), Unready(mx.array(1.0) * 1)
    meter.update(value, Unready(mx.array(2) + 1))
    value += 10
    assert (meter.avg, meter.count) == (1.0, 3)


def test_bad_updates_are_refused_and_an_empty_batch_is_ignored():
    meter = AverageMeter("x")
    for value, n in [(1, -1), (1, np.int64(-1)), (1, torch.tensor(-1)), (mx.ones(2), 1)]:
        with pytest.raises(ValueError, match=r"n must be|one number"):
            meter.update(value, n)
    meter.update(math.nan, 0)
    meter.update(3)
    assert meter.avg == 3


def test_inside_a_transformation():
    meter = AverageMeter("x")

    def loss(x):
        meter.update(x * 2)
        return x

    mx.grad(loss)(mx.array(2.0))
    assert meter.avg == 4
    with pytest.raises(ValueError, match="Return it from the compiled function"):
        mx.compile(loss)(mx.array(2.0))


def test_durations_set_add_and_time():
    clock = Clock()
    meter = DurationMeter("t", clock=clock)
    meter.update(9)
    meter.update(1)
    meter.add(2)
    with meter:
        clock.now += 4
    assert meter.compute() == 7


def test_throughput_is_since_the_last_reset():
    clock = Clock()
    meter = ThroughputMeter("tok/s", clock=clock)
    meter.update(mx.array(30))
    assert math.isnan(meter.compute())
    clock.now += 2
    assert [meter.compute(), meter.compute(), meter.compute(now=110)] == [15, 15, 3]
    meter.reset()
    meter.update(5)
    clock.now += 1
    assert meter.compute() == meter.reduce() == 5
