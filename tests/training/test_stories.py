"""Seeded stories of runs, reruns and mishaps, in which no good weights may be lost.

Training is repeatable, so stock's files at every step are known beforehand. After each event the
folder must hold what stock's would, or a later step of the same training.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from mlx_report import find_runs
from tests.support.processes import after_step, lora, small_disk, stock_lora

RATES = ("1e-3", "3e-3")
ITERS, SAVE_EVERY = 12, 4
WEIGHTS = "adapters.safetensors"
SIGNALS = {"stop": 2, "kill": 9}


@pytest.fixture(scope="module")
def flags(tiny_args):
    return [*tiny_args, "--iters", ITERS, "--save-every", SAVE_EVERY, "--steps-per-eval", "3"]


@pytest.fixture(scope="module")
def stocks(flags, tmp_path_factory):
    """The (rate, step) of each weights file that stock can write, by its contents."""
    known = {}
    for rate in RATES:
        folder = tmp_path_factory.mktemp("stock")
        stock_lora(*flags, "--learning-rate", rate, "--save-every", "1", "--adapter-path", folder)
        for path in folder.glob(f"0*_{WEIGHTS}"):
            known[path.read_bytes()] = rate, int(path.name[:7])
    return known


class Story:
    def __init__(self, seed, flags, stocks):
        self.draw, self.flags, self.stocks = random.Random(seed), flags, stocks
        self.folder, self.told = Path("adapters"), []

    @property
    def top(self):
        """A KeyError is a file that stock would never have written."""
        path = self.folder / WEIGHTS
        return self.stocks[path.read_bytes()] if path.exists() else None

    def launch(self, rate, *more, **options):
        arguments = [*self.flags, "--learning-rate", rate, "--adapter-path", self.folder, *more]
        return lora(*arguments, **options).output

    def run(self, disk=""):
        rate = self.draw.choice(RATES)
        self.launch(rate, setup=disk)
        assert self.top == (rate, ITERS)

    def fill_the_disk(self):
        """There is room for the files that are there, for stock's, and for little else."""
        one = len(next(iter(self.stocks)))
        sizes = {
            path.stat().st_ino: path.stat().st_size for path in self.folder.rglob("*.safetensors")
        }
        self.run(small_disk(str(self.folder), sum(sizes.values()) + self.draw.randint(6, 9) * one))

    def cut_short(self, how):
        rate, step, before = self.draw.choice(RATES), self.draw.randint(1, ITERS - 1), self.top
        number = SIGNALS[how]
        mishap = after_step(step, f"os.kill(os.getpid(), {number})")
        self.launch(rate, setup=mishap, code=130 if how == "stop" else -number)
        saved = (step - (how == "kill")) // SAVE_EVERY * SAVE_EVERY
        if saved:
            assert self.top == (rate, step if how == "stop" else saved)
        else:  # Stock would not have touched the folder yet.
            assert self.top == before or (before is None and self.top == (rate, step))

    def stop(self):
        self.cut_short("stop")

    def kill(self):
        self.cut_short("kill")

    def diverge(self):
        before = self.top
        self.launch("1e38", code=1)
        assert self.top == before

    def resume(self):
        if (before := self.top) is not None:
            refused = "cannot resume" in self.launch(before[0], "--resume", code=None)
            assert self.top == (before if refused else (before[0], ITERS))
            assert not refused or {"stock", "fill_the_disk"} & {*self.told}

    def stock(self):
        rate = self.draw.choice(RATES)
        stock_lora(*self.flags, "--learning-rate", rate, "--adapter-path", self.folder)

    def test(self):
        if (before := self.top) is not None:
            count = len(find_runs(self.folder))
            lora(
                *(f for f in self.flags if f != "--train"), "--test", "--adapter-path", self.folder
            )
            assert (self.top, len(find_runs(self.folder))) == (before, count)

    def copy(self):
        if self.folder.exists():
            self.folder = shutil.copytree(self.folder, Path(f"copy-{len(self.told)}"))

    def tell(self, event):
        self.told.append(event)
        kept = {run.id: (run.best.path / WEIGHTS).read_bytes() for run in self.finished_runs()}
        getattr(self, event)()
        now = {run.id: (run.best.path / WEIGHTS).read_bytes() for run in self.finished_runs()}
        assert kept.items() <= now.items(), "a finished run's best weights are gone"
        configs = [self.folder / each / "adapter_config.json" for each in (".", "best")]
        if all(map(Path.exists, configs)) and "stock" not in self.told:
            assert configs[0].read_text() == configs[1].read_text(), "best is another run's"

    def finished_runs(self):
        runs = find_runs(self.folder)
        return [run for run in runs if run.status == "finished" and run.best and run.best.path]


EVENTS = (
    "run stop stop kill kill diverge resume resume resume test copy fill_the_disk stock".split()
)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STORIES", "4"))))
def test_no_story_loses_good_weights(seed, flags, stocks):
    story = Story(seed, flags, stocks)
    for event in story.draw.choices(EVENTS, k=7):
        print(event)
        story.tell(event)
