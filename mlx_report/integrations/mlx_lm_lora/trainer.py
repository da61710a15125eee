"""All that we assume of mlx-lm-lora. Every patch is undone on the way out."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.integrations.flags import add_flags, flags_of
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.integrations.step_bar import BarTraining, StepBar
from mlx_report.integrations.trainer_protocol import (
    Host,
    LanguageModel,
    StartJob,
    TrainerIntegration,
    TrainingJob,
)
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.utils.metrics import DEFAULT_MONITORS, VALIDATION_LOSS, MonitoredMetric
from mlx_report.utils.training_callback import TrainingCallback
from mlx_report.utils.training_config import LmLoraTrainingConfig

train = import_trainer("mlx_lm_lora.train", "mlx-lm-lora")
utils = import_trainer("mlx_lm_lora.utils", "mlx-lm-lora")

_COUNTS_ITS_STEPS = ("grpo", "klpo", "ftpo", "dsla")  # The rest assume a full report window.
# These draw a fresh batch at each step, so NumPy's state is their place in the data.
_RESUMES_EXACTLY = ("sft", "dpo", "orpo", "cpo")


EXAMPLE = "mlx_report lm-lora --model MODEL --train --train-mode dpo --data DIR --report-to wandb"
FLAGS = flags_of("lm-lora")


def _parse(argv: list[str], stored: dict[str, Any], start: StartJob) -> None:
    """It merges its YAML and its defaults into the flags, and then calls its `run`."""
    parser, stock_run = train.build_parser(), train.run
    add_flags(parser, FLAGS, EXAMPLE)
    parser.set_defaults(**stored)

    def run(args: argparse.Namespace) -> None:
        with patched(train, run=stock_run):
            if not args.train:  # A test alone gives us nothing to report.
                stock_run(args, None)
                return
            training_config, weights = (
                LmLoraTrainingConfig.from_values(vars(args)),
                Path(args.adapter_path, WEIGHTS_FILE),
            )
            args.notify = None  # It saves its arguments.
            deciding = (
                DEFAULT_MONITORS.get(training_config.training_mode)
                if training_config.training_mode
                else None
            )
            objective = (
                MonitoredMetric(deciding.key, deciding.mode) if deciding else VALIDATION_LOSS
            )
            start(TrainingJob(training_config, weights, functools.partial(_load, args), objective))

    with patched(train, run=run), _with_or_without_metal():
        train.main(parser.parse_args(argv))


def _with_or_without_metal() -> contextlib.AbstractContextManager[None]:
    """It sets Metal's wired limit whatever the machine."""
    if mx.metal.is_available():
        return contextlib.nullcontext()
    info = mx.device_info() | {"max_recommended_working_set_size": 0}
    return patched(mx, device_info=lambda *_: info, set_wired_limit=lambda _: 0)


def _relabelled(args: Any, callback: TrainingCallback) -> ReportCorrector:
    return ReportCorrector(
        callback,
        None if args.train_mode in _COUNTS_ITS_STEPS else args.steps_per_report,
        validation_lead=1,
        validation_resets_timer=args.train_mode != "sft",
    )


def _load(args: Any, host: Host) -> None:
    """Let it load and prepare, hand its training to the host, and let it test and fuse."""
    reports = _relabelled(args, host.reporter)
    reports.before_first_report = lambda: host.fall_back("this mlx-lm-lora trains in another way")
    stock_load, stock_save_config = train.from_pretrained, utils.save_config
    held: list[tuple[Any, ...]] = []
    loaded: list[Any] = []  # the model and its tokenizer

    def load(*given: Any, **named: Any) -> Any:
        # Written now, the config would not match an earlier adapter's weights.
        with patched(utils, save_config=lambda *call: held.append(call)):
            loaded[:] = stock_load(*given, **named)
        return tuple(loaded)

    def intercepted(function: Callable[..., None]) -> Callable[..., None]:
        def call(*given: Any, **named: Any) -> None:
            if given or not named.keys() >= {"model", "optimizer", "args"}:
                return function(*given, **named)
            own = named["args"]
            bar = StepBar(sys.modules[function.__module__], own)
            training = BarTraining(
                model=named["model"],
                optimizer=named["optimizer"],
                adapter_config=dict(sorted(held[0][0].items())) if held else {},
                total=own.iters,
                save_every=own.steps_per_save,
                steps_per_update=own.gradient_accumulation_steps,
                package="mlx-lm-lora",
                bar=bar,
                reports=reports,
                host=host,
                resumes_exactly=args.train_mode in _RESUMES_EXACTLY and not args.qat_enable,
                model_to_evaluate=lambda: LanguageModel(
                    TrainableNetwork(named["model"]), loaded[1]
                ),
                start=lambda _: function(**named),
            )
            host.protect(training)
            if bar.is_ours:
                held.clear()
            return None

        return call

    functions = {
        name: intercepted(function)
        for name, function in vars(train).items()
        if name.startswith("train_") and name != "train_model" and callable(function)
    }
    with patched(train, from_pretrained=load, **functions):
        train.run(args, reports)
    for call in held:  # It has trained on its own, and saved as it does.
        stock_save_config(*call)


TRAINER = TrainerIntegration(LmLoraTrainingConfig, FLAGS, _parse)
