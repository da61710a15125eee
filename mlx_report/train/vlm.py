"""`mlx_report vlm`: mlx-vlm's trainer, protected."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.recipe import Recipe
from ..core.settings import Role, setting
from ..data.splits import data_fingerprints
from ..protection.parts import randomness_untouched
from ..trainers import mlx_vlm
from ..trainers.flags import add_flags, flags_of
from .launch import Caller, Job, Launch
from .trainer_loop import BarLoop, PlainReports

EXAMPLE = "mlx_report vlm --model MODEL --data DIR --output-path adapters --report-to tensorboard"
FLAGS = {flag: each for flag, each in flags_of("vlm").items() if flag != "--max-minutes"}  # its own


@dataclass(frozen=True, kw_only=True)
class VlmRecipe(Recipe):
    """The settings that only mlx-vlm has, and that mean something to a resume."""

    task: str | None = setting(None, Role.FIXED)
    dataset_config: Any = setting(None, Role.FIXED)
    lora_rank: int | None = setting(None, Role.FIXED)
    lora_alpha: float | None = setting(None, Role.FIXED)
    target_modules: Any = setting(None, Role.FIXED)
    train_vision: bool = setting(False, Role.FIXED)
    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATES)
    reference_model: str | None = setting(None, Role.VALIDATES | Role.PATH)
    steps_per_save: int = setting(0, Role.WATCHES)

    @property
    def steps_between_saves(self) -> int:
        return self.steps_per_save


RECIPE = VlmRecipe


class _VlmLoop(BarLoop):
    """mlx-vlm saves its own kinds of file, and a resume has to skip the batches that are done."""

    def write_files(self, folder: Path, numbered: int | None) -> None:
        self.training.save(folder, numbered)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        with randomness_untouched():
            self.training.skip_batches(self.protector.step)


def main(argv: list[str], caller: Caller, stored: dict[str, Any]) -> None:
    """`stored` are the settings of a run that is being resumed, which flags override."""

    def extend(parser: argparse.ArgumentParser) -> None:
        # Not mlx-lm's table: here `--adapter-path` loads weights, and YAML has no sections.
        add_flags(parser, FLAGS, EXAMPLE, {"lr": "learning_rate", "rank": "lora_rank"})
        parser.set_defaults(**stored)

    # These two choose which flags there are, before any default is looked at.
    kind = [f"--{name}={stored[name]}" for name in ("task", "algorithm") if stored.get(name)]
    mlx_vlm.parse_and_run([*kind, *argv], extend, lambda args, own: _run(args, own, caller))


def _run(args: argparse.Namespace, settings: mlx_vlm.Settings, caller: Caller) -> None:
    config = vars(args) | data_fingerprints(args.data)
    args.notify = None  # The trainer may save its arguments.
    recipe = replace(VlmRecipe.of(config), max_minutes=None)  # The trainer keeps its own time.
    launch = Launch(Job("vlm", recipe, Path(settings.adapter_file)), caller)

    def with_its_own_resume() -> None:
        launch.fall_back("--resume-state is mlx-vlm's own resume, which counts its steps anew")
        mlx_vlm.run_plain(args, settings, mlx_vlm.relabelled(PlainReports(launch.reporter)))

    def train(training: mlx_vlm.Training) -> None:
        loop = _VlmLoop(launch, training, reports)
        with loop.counting(training.bar, "mlx-vlm", resumes_exactly=mlx_vlm.resumes_exactly(args)):
            training.train(on_cap=loop.protector.stop)

    reports = mlx_vlm.relabelled(launch.reporter)
    reports.before_first_report = lambda: launch.fall_back("this mlx-vlm trains in another way")
    if args.resume_state:
        launch.run(with_its_own_resume)
    else:
        launch.run(lambda: mlx_vlm.run(args, settings, reports, train))
