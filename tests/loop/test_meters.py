import math
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlx_report import AverageMeter, DurationMeter, IterationMeter, RunningMeter, ThroughputMeter

SCALAR_TYPES = st.sampled_from(
    [float, np.float32, mx.array, torch.tensor, lambda x: mx.array([x]) * 1]
)
VALUES = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)
METERS = [AverageMeter, RunningMeter, DurationMeter, IterationMeter, ThroughputMeter]


class FakeClock:
    now = 100.0

    def __call__(self):
        return self.now


@given(st.lists(st.tuples(VALUES, st.integers(1, 999), SCALAR_TYPES), min_size=1, max_size=150))
def test_the_average_is_the_weighted_mean(updates):
    meter = AverageMeter("x")
    for value, n, to_scalar in updates:
        meter.update(to_scalar(value), to_scalar(float(n)))
    values, weights, _ = zip(*updates, strict=True)
    assert meter.avg == meter.compute()
    assert meter.avg == pytest.approx(np.average(values, weights=weights), abs=1e-6)
    assert meter.val == values[-1]
    assert meter.count == sum(weights)


@given(st.lists(VALUES, min_size=1, max_size=150), st.integers(1, 100), SCALAR_TYPES)
def test_the_running_mean_is_of_the_last_values(values, window, to_scalar):
    meter = RunningMeter("x", window)
    for value in values:
        meter.update(to_scalar(value))
    assert meter.compute() == pytest.approx(np.mean(values[-window:]), abs=1e-6)


@pytest.mark.parametrize("meter_class", METERS)
def test_an_empty_meter_reads_nan(meter_class):
    meter = meter_class("x")
    assert math.isnan(meter.compute())
    assert str(meter).startswith("x: ")
    meter.update(mx.array(2))
    assert meter.compute() > 0
    meter.reset()
    assert math.isnan(meter.compute())


def test_meters_print_their_name_and_value():
    loss = AverageMeter("loss", ":.2f")
    epoch = IterationMeter("epoch", 10)
    time = DurationMeter("t")
    loss.update(0.7)
    loss.update(0.52)
    epoch.update(mx.array(3))
    time.update(3725)
    assert [*map(str, (loss, epoch, time))] == ["loss: 0.52 (0.61)", "epoch: 3/10", "t: 1h 02m"]


def test_sums_are_in_double_precision_and_memory_stays_flat():
    meter = AverageMeter("x")
    two = mx.array(2.0, mx.bfloat16)
    tracemalloc.start()
    for _ in range(100_000):
        meter.update(two)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert meter.avg == 2.0
    assert meter.sum == 200_000.0
    assert allocated_bytes < 100_000


def test_a_pending_value_does_not_keep_its_graph_alive():
    meter = AverageMeter("x")
    before = mx.get_active_memory()
    for _ in range(50):
        megabyte = mx.ones(2**18) * 2
        mx.eval(megabyte)
        meter.update(megabyte.mean())
    mx.synchronize()
    assert mx.get_active_memory() - before < 5 * 2**20


def test_update_does_not_read_and_takes_a_snapshot():
    class UnreadableArray(mx.array):
        def tolist(self):
            pytest.fail("it waited for the device")

        item = __float__ = tolist

    meter = AverageMeter("x")
    value = UnreadableArray(mx.array(1.0) * 1)
    meter.update(value, UnreadableArray(mx.array(2) + 1))
    value += 10
    assert meter.avg == 1.0
    assert meter.count == 3


def test_bad_updates_are_refused_and_an_empty_batch_is_ignored():
    meter = AverageMeter("x")
    for value, n in [(1, -1), (1, np.int64(-1)), (1, torch.tensor(-1)), (mx.ones(2), 1)]:
        with pytest.raises(ValueError, match=r"n must be|one number"):
            meter.update(value, n)
    meter.update(math.nan, 0)
    meter.update(3)
    assert meter.avg == 3


@pytest.mark.external
def test_update_works_under_grad_and_explains_the_error_under_compile():
    meter = AverageMeter("x")

    def loss(x):
        meter.update(x * 2)
        return x

    mx.grad(loss)(mx.array(2.0))
    assert meter.avg == 4
    with pytest.raises(ValueError, match="Return it from the compiled function"):
        mx.compile(loss)(mx.array(2.0))


def test_a_duration_can_be_set_added_to_and_timed():
    clock = FakeClock()
    meter = DurationMeter("t", clock=clock)
    meter.update(9)
    meter.update(1)
    meter.add(2)
    with meter:
        clock.now += 4
    assert meter.compute() == 7


def test_throughput_is_since_the_last_reset():
    clock = FakeClock()
    meter = ThroughputMeter("tok/s", clock=clock)
    meter.update(mx.array(30))
    assert math.isnan(meter.compute())
    clock.now += 2
    assert [meter.compute(), meter.compute(), meter.compute(now=110)] == [15, 15, 3]
    meter.reset()
    meter.update(5)
    clock.now += 1
    assert meter.compute() == 5
    assert meter.reduce() == 5
