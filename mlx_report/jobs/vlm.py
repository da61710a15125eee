"""`mlx_report vlm`: mlx-vlm's trainer, protected."""

import argparse
from pathlib import Path
from typing import Any

from ..protection.parts import randomness_untouched
from ..trainers import mlx_vlm
from .launch import Caller, Job, Launch
from .options import FLAGS as ALL_FLAGS
from .options import LaunchOptions, add_flags
from .resume import data_fingerprints
from .trainer_loop import BarLoop, PlainReports

EXAMPLE = "mlx_report vlm --model MODEL --data DIR --output-path adapters --report-to tensorboard"
FLAGS = {flag: options for flag, options in ALL_FLAGS.items() if flag != "--max-minutes"}  # its own

_FIXED = set(
    """
    model data dataset data_fingerprint dataset_config task algorithm train_type lora_rank
    lora_alpha target_modules train_vision optimizer batch_size gradient_accumulation_steps seed
    """.split()
)
# These change what a validation measures, and so what the best so far means.
_FIXED |= set("val_batches max_seq_length train_on_completions beta reference_model".split())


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
    options = LaunchOptions.among(config | {"max_minutes": None})
    launch = Launch(Job("vlm", options, Path(settings.adapter_file), config, _FIXED), caller)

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
