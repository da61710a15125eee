import pytest

from tests.support.crashes import crash_a_fine_tune, crash_a_loop
from tests.support.processes import lora

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("seed", "trackers"), [(0, "tensorboard,wandb,swanlab"), (1, "tensorboard")]
)
def test_a_killed_loop_loses_no_report_and_sync_completes_the_trackers(seed, trackers):
    crash_a_loop(seed, trackers)


def test_a_killed_fine_tune_resumes_exactly(tiny_args):
    arguments = [*tiny_args, "--iters", "20"]
    lora(*arguments, "--adapter-path", "whole")
    for seed in range(2):
        crash_a_fine_tune(seed, arguments, "whole")
