"""All five trackers get the same run, on threads and from the companion, across a kill."""

import signal
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.runs.liveness import wait_for_companion
from tests.support import readback
from tests.support.processes import python

ALL_TRACKERS = "tensorboard,wandb,swanlab,mlflow,trackio"
TRAINING_SCRIPT = f"""
    import os
    import numpy as np
    from mlx_report import Audio, Histogram, Image, Reporter, Table, Video, find_runs
    earlier = find_runs()
    options = {{"companion": sys.argv[1] == "True", "finish_timeout": 120}}
    reporter = Reporter("{ALL_TRACKERS}", config={{"_start": len(earlier)}}, **options)
    reporter.start(resume=earlier[0].id if earlier else None)
    for step in range(4, 7) if earlier else range(1, 4):
        reporter.log({{"loss": step / 8, "val/acc": -step}}, step)
    if earlier:
        pixels = np.zeros((2, 4, 4, 3))
        media = {{"i": Image(pixels[0]), "v": Video(pixels), "h": Histogram([1, 2]), "t": "words"}}
        media["a"], media["rows"] = Audio(np.zeros(80), 8000), Table([["x", 1], [None, "y"]])
        reporter.log(media, 6)
        reporter.finish()
    else:
        if sys.argv[1] == "False":
            reporter.flush()
        os.kill(os.getpid(), signal.SIGKILL)
"""
MEDIA_KEYS = {"i", "v", "h", "t", "a", "rows"}


def deduplicate(points):
    """Drop repeated points, since an SDK that lost its buffer in the kill is sent them again."""
    return {key: sorted(set(points[key])) for key in ("loss", "val/acc")}


def assert_trackers_match_journal(*, exactly_once):
    expected = readback.journal(*find_runs())
    for name in ALL_TRACKERS.split(","):
        points = getattr(readback, name)(".")
        assert deduplicate(points) == expected, name
        if exactly_once or name not in ("wandb", "swanlab"):
            assert points["loss"] == expected["loss"], name


@pytest.mark.slow
@pytest.mark.parametrize("companion", [False, True], ids=["threads", "companion"])
def test_every_tracker_gets_the_numbers_media_and_outcome_across_a_kill(companion):
    assert python(TRAINING_SCRIPT, companion, check=False).returncode == -signal.SIGKILL
    (run,) = find_runs()
    if companion:
        wait_for_companion(run.path, 300)
        assert_trackers_match_journal(exactly_once=True)
        crashed = {"wandb": 1, "swanlab": "CRASHED", "mlflow": "FAILED", "trackio": "crashed"}
        assert readback.last_outcomes(".") == crashed
        assert 'class="status crashed' in (run.path / "report.html").read_text()

    assert "mlx-report:" not in python(TRAINING_SCRIPT, companion).stderr
    assert_trackers_match_journal(exactly_once=companion)
    ended = {"wandb": 0, "swanlab": "FINISHED", "mlflow": "FINISHED", "trackio": "finished"}
    assert readback.last_outcomes(".") == ended
    tags = readback.tensorboard_events(".").Tags()
    swanlab = [*readback.swanlab_records(".", "media"), *readback.swanlab_records(".", "histogram")]
    received = {
        "tensorboard": {*tags["images"], *tags["histograms"], *tags["tensors"], *tags["audio"]},
        "wandb": {key.partition(".")[0] for key in readback.wandb(".")},
        "swanlab": {record.key for record in swanlab},
        "mlflow": {path.parent.name for path in Path("mlruns").rglob("0000006.*")},
        "trackio": set(readback.trackio(".")),
    }
    assert {name: MEDIA_KEYS - keys for name, keys in received.items() if MEDIA_KEYS - keys} == {}
