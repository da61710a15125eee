"""`mlx_report lm-lora`: mlx-lm-lora's trainer, protected."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.recipe import Recipe
from ..core.settings import Role, setting
from ..data.splits import data_fingerprints
from ..store.layout import WEIGHTS
from ..trainers import mlx_lm_lora
from ..trainers.flags import add_flags, flags_of
from .launch import Caller, Job, Launch
from .trainer_loop import BarLoop

EXAMPLE = "mlx_report lm-lora --model MODEL --train --train-mode dpo --data DIR --report-to wandb"


@dataclass(frozen=True, kw_only=True)
class LmLoraRecipe(Recipe):
    """The settings that only mlx-lm-lora has, and that mean something to a resume."""

    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATES)
    reference_model_path: str | None = setting(None, Role.VALIDATES | Role.PATH)
    reward_functions_file: str | None = setting(None, Role.PATH)


RECIPE = LmLoraRecipe
FLAGS = flags_of("lm-lora")


def main(argv: list[str], caller: Caller, stored: dict[str, Any]) -> None:
    """`stored` are the settings of a run that is being resumed, which flags override."""
    parser = mlx_lm_lora.build_parser()
    add_flags(parser, FLAGS, EXAMPLE)
    parser.set_defaults(**stored)
    mlx_lm_lora.complete(parser.parse_args(argv), lambda args: _run(args, caller))


def _run(args: argparse.Namespace, caller: Caller) -> None:
    if not args.train:  # A test alone gives us nothing to report.
        mlx_lm_lora.run(args, None, lambda training: training.train())
        return
    config = vars(args) | data_fingerprints(args.data)
    args.notify = None  # The trainer saves its arguments.
    weights = Path(args.adapter_path) / WEIGHTS
    launch = Launch(Job("lm-lora", LmLoraRecipe.of(config), weights), caller)
    reports = mlx_lm_lora.relabelled(args, launch.reporter)
    reports.before_first_report = lambda: launch.fall_back("this mlx-lm-lora trains in another way")

    def train(training: mlx_lm_lora.Training) -> None:
        loop, exact = BarLoop(launch, training, reports), mlx_lm_lora.resumes_exactly(args)
        with loop.counting(training.bar, "mlx-lm-lora", resumes_exactly=exact):
            training.train()

    launch.run(lambda: mlx_lm_lora.run(args, reports, train))
