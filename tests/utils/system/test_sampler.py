import threading

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.utils.system import mac, sampler, subprocesses
from tests.support.processes import wait_for
from tests.support.runs import Recording

IOREG = """+-o AGXAcceleratorG14X  <class AGXAcceleratorG14X, id 0x100000abc, registered>
    {
      "PerformanceStatistics" = {"In use system memory (driver)"=0,\
"Alloc system memory"=9000000000,\
"Renderer Utilization %"=61,"Device Utilization %"=88,"In use system memory"=7500000000}
      "model" = "Apple M2 Max"
    }"""


@pytest.mark.parametrize(
    ("probe", "output", "readings"),
    [
        (mac.gpu, IOREG, {"gpu_utilization": 88, "gpu_memory": 7.5}),
        (mac.gpu, "+-o AppleParavirtGPU  <class AppleParavirtGPU>\n{\n}", {}),
        (mac.memory_pressure, "kern.memorystatus_vm_pressure_level: 4", {"memory_pressure": 4}),
        (mac.thermal_pressure, "com.apple.system.thermalpressurelevel 2", {"thermal_pressure": 2}),
        (mac.low_power_mode, " standby  1\n lowpowermode   1\n", {"low_power_mode": 1}),
        (mac.low_power_mode, " standby  1\n powermode   2\n", {"low_power_mode": 0}),
        (mac.low_power_mode, " standby  1\n", {}),
    ],
)
def test_a_macs_programs_are_read(monkeypatch, probe, output, readings):
    monkeypatch.setattr(mac, "read_output", lambda *command: output)
    assert probe() == readings


@pytest.mark.parametrize("command", [["no-such-program"], ["false"], ["sleep", "30"]])
def test_a_program_that_fails_gives_no_answer(monkeypatch, command):
    monkeypatch.setattr(subprocesses, "TIME_LIMIT", 0.1)
    assert subprocesses.read_output(*command) == ""


def test_each_probe_fails_alone_and_a_stuck_one_is_not_asked_again(monkeypatch):
    monkeypatch.setattr(sampler, "TIME_LIMIT", 0.2)
    release, calls, samples = threading.Event(), [], []

    def stuck():
        calls.append(1)
        release.wait()
        return {}

    running = sampler.SystemSampler(samples.append, 0.01, [lambda: 1 / 0, stuck, lambda: {"x": 1}])
    wait_for(lambda: len(samples) >= 3)
    running.stop()
    release.set()
    assert (samples[:3], calls) == ([{"system/x": 1}] * 3, [1])


def test_samples_are_on_by_default_and_keep_off_the_step_axis():
    plain, curious = Recording(), Recording()
    curious.system_samples = True
    with Reporter([plain, curious]) as reporter:
        wait_for(lambda: "system/free_memory" in find_runs()[0].keys())
        reporter.log({"loss": 1.0})
    (run,) = find_runs()
    assert run.series("system/free_memory")[1][0] > 0
    assert run.series("system/swap_growth")[1].tolist() == [0]
    assert (plain.points, run.summary.step) == ([(0, {"loss": 1.0})], 0)
    assert [record.axis for record in curious.records] == ["seconds", "iteration"]


def test_a_users_key_does_not_merge_with_a_sampled_one():
    with Reporter() as reporter, pytest.warns(RuntimeWarning, match="system/free_memory"):
        reporter.log({"system": {"free_memory": -1}}, 100)
    (run,) = find_runs()
    assert run.series("system/free_memory'")[1].tolist() == [-1]
    assert {*run.keys()} - sampler.SAMPLED_KEYS == {"system/free_memory'"}


def test_samples_can_be_turned_off():
    with Reporter(system_interval=None) as reporter:
        reporter.log({"loss": 1.0})
    assert find_runs()[0].keys() == ["loss"]
