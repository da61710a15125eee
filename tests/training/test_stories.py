"""Seeded random sequences of runs, reruns and accidents, in which no good weights may be lost.

Training is repeatable, so plain mlx-lm's files at every step are known beforehand. After each event
the folder must hold what it would under mlx-lm, or a later step of the same training.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from mlx_report import find_runs
from tests.support.processes import after_step, lora, small_disk, stock_lora

LEARNING_RATES = ("1e-3", "3e-3")
ITERS = 12
SAVE_EVERY = 4
WEIGHTS = "adapters.safetensors"
SIGNALS = {"stop": 2, "kill": 9}


@pytest.fixture(scope="module")
def flags(tiny_args):
    return [*tiny_args, "--iters", ITERS, "--save-every", SAVE_EVERY, "--steps-per-eval", "3"]


@pytest.fixture(scope="module")
def known_weights(flags, tmp_path_factory):
    """Map the contents of each weights file that mlx-lm can write to its learning rate and step."""
    known = {}
    for learning_rate in LEARNING_RATES:
        folder = tmp_path_factory.mktemp("stock")
        stock_lora(
            *flags, "--learning-rate", learning_rate, "--save-every", "1", "--adapter-path", folder
        )
        for path in folder.glob(f"0*_{WEIGHTS}"):
            known[path.read_bytes()] = learning_rate, int(path.name[:7])
    return known


class Story:
    """Applies events to an adapter folder. Each event is a method, which checks its own result."""

    def __init__(self, seed, flags, known_weights):
        self.rng = random.Random(seed)
        self.flags = flags
        self.known_weights = known_weights
        self.folder = Path("adapters")
        self.history = []

    @property
    def top_weights(self):
        """The top-level weights' learning rate and step. A KeyError means unknown weights."""
        path = self.folder / WEIGHTS
        return self.known_weights[path.read_bytes()] if path.exists() else None

    def launch(self, learning_rate, *more, **options):
        arguments = [
            *self.flags,
            "--learning-rate",
            learning_rate,
            "--adapter-path",
            self.folder,
            *more,
        ]
        return lora(*arguments, **options).output

    def run(self, disk=""):
        learning_rate = self.rng.choice(LEARNING_RATES)
        self.launch(learning_rate, setup=disk)
        assert self.top_weights == (learning_rate, ITERS)

    def fill_the_disk(self):
        """Train on a disk with room for the existing files, for mlx-lm's, and for little else."""
        weights_bytes = len(next(iter(self.known_weights)))
        sizes = {
            path.stat().st_ino: path.stat().st_size for path in self.folder.rglob("*.safetensors")
        }
        capacity = sum(sizes.values()) + self.rng.randint(6, 9) * weights_bytes
        self.run(small_disk(str(self.folder), capacity))

    def interrupt(self, event):
        learning_rate = self.rng.choice(LEARNING_RATES)
        step = self.rng.randint(1, ITERS - 1)
        before = self.top_weights
        signal_number = SIGNALS[event]
        send_signal = after_step(step, f"os.kill(os.getpid(), {signal_number})")
        self.launch(
            learning_rate, setup=send_signal, code=130 if event == "stop" else -signal_number
        )
        last_savable_step = step - 1 if event == "kill" else step
        saved = last_savable_step // SAVE_EVERY * SAVE_EVERY
        if saved:
            assert self.top_weights == (learning_rate, step if event == "stop" else saved)
        else:  # mlx-lm would not have touched the folder yet.
            assert self.top_weights == before or (
                before is None and self.top_weights == (learning_rate, step)
            )

    def stop(self):
        self.interrupt("stop")

    def kill(self):
        self.interrupt("kill")

    def diverge(self):
        before = self.top_weights
        self.launch("1e38", code=1)
        assert self.top_weights == before

    def resume(self):
        before = self.top_weights
        if before is not None:
            refused = "cannot resume" in self.launch(before[0], "--resume", code=None)
            assert self.top_weights == (before if refused else (before[0], ITERS))
            if refused:
                assert {"stock", "fill_the_disk"} & {*self.history}

    def stock(self):
        learning_rate = self.rng.choice(LEARNING_RATES)
        stock_lora(*self.flags, "--learning-rate", learning_rate, "--adapter-path", self.folder)

    def test(self):
        before = self.top_weights
        if before is not None:
            count = len(find_runs(self.folder))
            lora(
                *(flag for flag in self.flags if flag != "--train"),
                "--test",
                "--adapter-path",
                self.folder,
            )
            assert self.top_weights == before
            assert len(find_runs(self.folder)) == count

    def copy(self):
        if self.folder.exists():
            self.folder = shutil.copytree(self.folder, Path(f"copy-{len(self.history)}"))

    def play(self, event):
        self.history.append(event)
        kept = {run.id: (run.best.path / WEIGHTS).read_bytes() for run in self.finished_runs()}
        getattr(self, event)()
        now = {run.id: (run.best.path / WEIGHTS).read_bytes() for run in self.finished_runs()}
        assert kept.items() <= now.items(), "a finished run's best weights are gone"
        configs = [self.folder / subfolder / "adapter_config.json" for subfolder in (".", "best")]
        if all(map(Path.exists, configs)) and "stock" not in self.history:
            assert configs[0].read_text() == configs[1].read_text(), "best is another run's"

    def finished_runs(self):
        runs = find_runs(self.folder)
        return [run for run in runs if run.status == "finished" and run.best and run.best.path]


EVENTS = (
    "run stop stop kill kill diverge resume resume resume test copy fill_the_disk stock".split()
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("STORIES", "4"))))
def test_no_story_loses_good_weights(seed, flags, known_weights):
    story = Story(seed, flags, known_weights)
    for event in story.rng.choices(EVENTS, k=7):
        print(event)
        story.play(event)
