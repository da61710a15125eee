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
        (mac.read_gpu_usage, IOREG, {"gpu_utilization": 88, "gpu_memory": 7.5}),
        (mac.read_gpu_usage, "+-o AppleParavirtGPU  <class AppleParavirtGPU>\n{\n}", {}),
        (
            mac.read_memory_pressure,
            "kern.memorystatus_vm_pressure_level: 4",
            {"memory_pressure": 4},
        ),
        (
            mac.read_thermal_pressure,
            "com.apple.system.thermalpressurelevel 2",
            {"thermal_pressure": 2},
        ),
        (mac.read_low_power_mode, " standby  1\n lowpowermode   1\n", {"low_power_mode": 1}),
        (mac.read_low_power_mode, " standby  1\n powermode   2\n", {"low_power_mode": 0}),
        (mac.read_low_power_mode, " standby  1\n", {}),
    ],
)
def test_mac_probes_parse_the_output_of_system_programs(monkeypatch, probe, output, readings):
    monkeypatch.setattr(mac, "read_output", lambda *command: output)
    assert probe() == readings


@pytest.mark.parametrize("command", [["no-such-program"], ["false"], ["sleep", "30"]])
def test_a_missing_failing_or_slow_program_gives_empty_output(monkeypatch, command):
    monkeypatch.setattr(subprocesses, "TIMEOUT_SECONDS", 0.1)
    assert subprocesses.read_output(*command) == ""


def test_a_failing_probe_does_not_affect_others_and_a_stuck_one_is_not_called_again(monkeypatch):
    monkeypatch.setattr(sampler, "TIMEOUT_SECONDS", 0.2)
    release = threading.Event()
    calls = []
    samples = []

    def stuck():
        calls.append(1)
        release.wait()
        return {}

    system_sampler = sampler.SystemSampler(
        samples.append, 0.01, [lambda: 1 / 0, stuck, lambda: {"x": 1}]
    )
    wait_for(lambda: len(samples) >= 3)
    system_sampler.stop()
    release.set()
    assert samples[:3] == [{"system/x": 1}] * 3
    assert calls == [1]


def test_system_metrics_are_on_by_default_and_do_not_use_the_step_axis():
    plain = Recording()
    with_samples = Recording()
    with_samples.system_samples = True
    with Reporter([plain, with_samples]) as reporter:
        wait_for(lambda: "system/free_memory" in find_runs()[0].keys())
        reporter.log({"loss": 1.0})
    (run,) = find_runs()
    assert run.series("system/free_memory")[1][0] > 0
    assert run.series("system/swap_growth")[1].tolist() == [0]
    assert plain.points == [(0, {"loss": 1.0})]
    assert run.summary.step == 0
    assert [record.axis for record in with_samples.records] == ["seconds", "iteration"]


def test_a_users_key_does_not_merge_with_a_sampled_one():
    with Reporter() as reporter, pytest.warns(RuntimeWarning, match="system/free_memory"):
        reporter.log({"system": {"free_memory": -1}}, 100)
    (run,) = find_runs()
    assert run.series("system/free_memory'")[1].tolist() == [-1]
    assert {*run.keys()} - sampler.SAMPLED_KEYS == {"system/free_memory'"}


def test_system_metrics_can_be_turned_off():
    with Reporter(system_interval=None) as reporter:
        reporter.log({"loss": 1.0})
    assert find_runs()[0].keys() == ["loss"]
