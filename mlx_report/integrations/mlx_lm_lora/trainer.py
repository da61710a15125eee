"""Run mlx-lm-lora's trainer under our launcher. Every patch is undone on exit."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.integrations.flags import add_flags, get_launcher_flags
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.integrations.sweep_trial import SweepTrial
from mlx_report.integrations.tqdm_hook import TqdmHook, TqdmTraining
from mlx_report.integrations.trainer_protocol import (
    LanguageModel,
    StartJob,
    TrainerIntegration,
    TrainingHost,
    TrainingJob,
)
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.utils.metrics import DEFAULT_MONITORS, VALIDATION_LOSS, MonitoredMetric
from mlx_report.utils.training_callback import TrainingCallback
from mlx_report.utils.training_config import LmLoraTrainingConfig

train = import_trainer("mlx_lm_lora.train", "mlx-lm-lora")
utils = import_trainer("mlx_lm_lora.utils", "mlx-lm-lora")

# The other modes assume a full report window when they compute their speed.
_MODES_THAT_COUNT_STEPS = ("grpo", "klpo", "ftpo", "dsla")
# These draw a fresh batch at each step, so NumPy's random state is their position in the data.
_MODES_THAT_RESUME_EXACTLY = ("sft", "dpo", "orpo", "cpo")

EXAMPLE = "mlx_report lm-lora --model MODEL --train --train-mode dpo --data DIR --report-to wandb"
FLAGS = get_launcher_flags("lm-lora")


def _parse_and_start(argv: list[str], stored: dict[str, Any], start: StartJob) -> None:
    """Let mlx-lm-lora parse the command line, on top of the stored settings, and start the job.

    Its `main` merges its YAML and its defaults into the flags, and then calls our `run`.
    """
    parser = train.build_parser()
    original_run = train.run
    add_flags(parser, FLAGS, EXAMPLE)
    parser.set_defaults(**stored)
    trial = SweepTrial(parser, is_resuming=bool(stored))

    def run(args: argparse.Namespace) -> None:
        vars(args).update(trial.get_changes(vars(args)))
        with patched(train, run=original_run):
            if not args.train:  # A test alone gives us nothing to report.
                original_run(args, None)
                return
            training_config = LmLoraTrainingConfig.from_values(vars(args))
            args.notify = None  # mlx-lm-lora saves its arguments, and this one is a secret.
            job = TrainingJob(
                training_config=training_config,
                weights=Path(args.adapter_path, WEIGHTS_FILE),
                load=functools.partial(_load_and_train, args),
                objective=_choose_monitored_metric(training_config),
            )
            start(job)

    with patched(train, run=run), _stub_missing_metal():
        train.main(parser.parse_args(trial.rewrite_arguments(argv)))


def _choose_monitored_metric(training_config: LmLoraTrainingConfig) -> MonitoredMetric:
    """Return the metric that selects the best weights in this training mode."""
    mode = training_config.training_mode
    metric = DEFAULT_MONITORS.get(mode) if mode else None
    if metric is None:
        return VALIDATION_LOSS
    return MonitoredMetric(metric.key, metric.mode)


def _stub_missing_metal() -> contextlib.AbstractContextManager[None]:
    """Stub out Metal's wired limit if there is no Metal, since mlx-lm-lora always sets it."""
    if mx.metal.is_available():
        return contextlib.nullcontext()
    info = mx.device_info() | {"max_recommended_working_set_size": 0}
    return patched(mx, device_info=lambda *_: info, set_wired_limit=lambda _: 0)


def _make_corrector(args: Any, callback: TrainingCallback) -> ReportCorrector:
    """Wrap a callback, so that it gets corrected reports of this training mode."""
    counts_steps = args.train_mode in _MODES_THAT_COUNT_STEPS
    return ReportCorrector(
        callback,
        assumed_window=None if counts_steps else args.steps_per_report,
        validation_lead=1,
        validation_resets_timer=args.train_mode != "sft",
    )


def _load_and_train(args: Any, host: TrainingHost) -> None:
    """Let mlx-lm-lora load, hand its training to the host, and then let it test and fuse."""
    corrector = _make_corrector(args, host.reporter)
    corrector.before_first_report = lambda: host.fall_back(
        "this version of mlx-lm-lora has an unsupported training loop"
    )
    original_load = train.from_pretrained
    original_save_config = utils.save_config
    deferred_saves: list[tuple[Any, ...]] = []  # the arguments of each call to `save_config`
    loaded: list[Any] = []  # the model and its tokenizer

    def load(*load_args: Any, **kwargs: Any) -> Any:
        # If it were written now, the config would not match an earlier adapter's weights.
        with patched(utils, save_config=lambda *save_args: deferred_saves.append(save_args)):
            loaded[:] = original_load(*load_args, **kwargs)
        return tuple(loaded)

    def train_protected(function: Callable[..., None], /, *positional: Any, **kwargs: Any) -> None:
        if positional or not kwargs.keys() >= {"model", "optimizer", "args"}:
            function(*positional, **kwargs)
            return
        model = kwargs["model"]
        training_args = kwargs["args"]
        adapter_config = deferred_saves[0][0] if deferred_saves else {}
        hook = TqdmHook(sys.modules[function.__module__], training_args)
        training = TqdmTraining(
            model=model,
            optimizer=kwargs["optimizer"],
            adapter_config=dict(sorted(adapter_config.items())),
            total=training_args.iters,
            save_every=training_args.steps_per_save,
            steps_per_update=training_args.gradient_accumulation_steps,
            package="mlx-lm-lora",
            hook=hook,
            corrector=corrector,
            host=host,
            resumes_exactly=args.train_mode in _MODES_THAT_RESUME_EXACTLY and not args.qat_enable,
            model_to_evaluate=lambda: LanguageModel(
                TrainableNetwork(model), tokenizer=loaded[1], alters_base=args.qat_enable
            ),
            start=lambda _: function(**kwargs),
        )
        host.protect(training)
        if hook.is_active:
            deferred_saves.clear()

    replacements = {
        name: functools.partial(train_protected, function)
        for name, function in vars(train).items()
        if name.startswith("train_") and name != "train_model" and callable(function)
    }
    with patched(train, from_pretrained=load, **replacements):
        train.run(args, corrector)
    # Any that remain mean that mlx-lm-lora trained unprotected, and saved its own weights.
    for save_args in deferred_saves:
        original_save_config(*save_args)


TRAINER = TrainerIntegration(
    training_config=LmLoraTrainingConfig, flags=FLAGS, parse=_parse_and_start
)
