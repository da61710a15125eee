"""`mlx_report lm-lora`: mlx-lm-lora's trainer, protected."""

import argparse
from pathlib import Path
from typing import Any

from ..store.layout import WEIGHTS
from ..trainers import mlx_lm_lora
from .launch import Caller, Job, Launch
from .options import FLAGS, LaunchOptions, add_flags
from .resume import data_fingerprints
from .trainer_loop import BarLoop

EXAMPLE = "mlx_report lm-lora --model MODEL --train --train-mode dpo --data DIR --report-to wandb"

_FIXED = set(
    """
    model data data_fingerprint train_mode train_type num_layers seed lora_parameters optimizer
    batch_size gradient_accumulation_steps
    """.split()
)
# These change what a validation measures, and so what the best so far means.
_FIXED |= set("val_batches max_seq_length mask_prompt beta reference_model_path".split())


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
    launch = Launch(Job("lm-lora", LaunchOptions.among(config), weights, config, _FIXED), caller)
    reports = mlx_lm_lora.relabelled(args, launch.reporter)
    reports.before_first_report = lambda: launch.fall_back("this mlx-lm-lora trains in another way")

    def train(training: mlx_lm_lora.Training) -> None:
        loop, exact = BarLoop(launch, training, reports), mlx_lm_lora.resumes_exactly(args)
        with loop.counting(training.bar, "mlx-lm-lora", resumes_exactly=exact):
            training.train()

    launch.run(lambda: mlx_lm_lora.run(args, reports, train))
