"""All that we assume of mlx-vlm. Every patch is undone on the way out."""

import argparse
import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.integrations.flags import add_flags, flags_of
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.integrations.mlx_vlm.model import VlmModel
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.integrations.step_bar import BarTraining, StepBar
from mlx_report.integrations.trainer_protocol import (
    Host,
    StartJob,
    Steps,
    TrainerIntegration,
    TrainingJob,
    VisionLanguageModel,
)
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.utils.files import atomic_file
from mlx_report.utils.messages import UsageError
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import get_world_size
from mlx_report.utils.training_callback import StopTraining, TrainingCallback
from mlx_report.utils.training_config import TrainingConfig, VlmTrainingConfig

train = import_trainer("mlx_vlm.train", "mlx-vlm")
engine = import_trainer("mlx_vlm.trainer.common.engine", "mlx-vlm")

Settings = Any  # one of its dataclasses, which depends on the task and the algorithm


EXAMPLE = "mlx_report vlm --model MODEL --data DIR --output-path adapters --report-to tensorboard"
# It has a time limit of its own, under the same flag.
FLAGS = {flag: each for flag, each in flags_of("vlm").items() if flag != "--max-minutes"}


def _parse(argv: list[str], stored: dict[str, Any], start: StartJob) -> None:
    stock_parser, stock_run = train.build_parser, train.run

    def build_parser(*args: Any, **kwargs: Any) -> Any:
        parser = stock_parser(*args, **kwargs)
        # Not mlx-lm's other names: here `--adapter-path` loads weights, and YAML has no sections.
        add_flags(parser, FLAGS, EXAMPLE, {"lr": "learning_rate", "rank": "lora_rank"})
        parser.set_defaults(**stored)
        return parser

    def run(args: argparse.Namespace, settings: Settings) -> None:
        training_config = replace(VlmTrainingConfig.from_values(vars(args)), max_minutes=None)
        args.notify = None  # It may save its arguments.
        with patched(train, run=stock_run):
            start(
                TrainingJob(
                    training_config,
                    Path(settings.adapter_file),
                    functools.partial(_load, args, settings),
                )
            )

    # These two choose which flags there are, before any default is looked at.
    kind = [f"--{name}={stored[name]}" for name in ("task", "algorithm") if stored.get(name)]
    with patched(train, build_parser=build_parser, run=run):
        train.main([*kind, *argv])


def _saving_in(training_config: TrainingConfig, folder: Path) -> dict[str, str]:
    return {"output_path": str(folder / Path(training_config.adapter_file).name)}


def _relabelled(callback: TrainingCallback) -> ReportCorrector:
    corrected = ReportCorrector(callback, assumed_window=None)
    corrected.train_report_on_all_ranks = True  # type: ignore[attr-defined]
    return corrected


class _VlmTraining(BarTraining):
    """A `TrainerIntegration` whose `train` was about to be called."""

    def __init__(self, trainer: Any, reports: ReportCorrector, host: Host, algorithm: str) -> None:
        super().__init__(
            model=trainer.model,
            optimizer=trainer.optimizer,
            adapter_config=_adapter_config(trainer.model),
            total=trainer.args.iters,
            save_every=trainer.args.steps_per_save,
            steps_per_update=trainer.args.gradient_accumulation_steps,
            package="mlx-vlm",
            bar=StepBar(engine, trainer.args),
            reports=reports,
            host=host,
            # The online algorithms keep rollouts, which no checkpoint of ours holds.
            resumes_exactly=algorithm not in ("grpo", "ppo"),
            model_to_evaluate=lambda: _model_to_evaluate(trainer, algorithm),
            start=self._run_its_loop,
        )
        self.cap: Exception | None = None  # one of its own reasons to stop, put off until we save
        self._trainer = trainer
        self._batches: Iterator[Any] = iter(())

    def write_files(self, folder: Path, numbered: int | None, config: dict[str, Any]) -> None:
        """Write its files, with its own saver."""
        save = self._trainer.task.save_weights or engine.save_trainable_weights
        path = folder / Path(self._trainer.args.adapter_file).name
        # Its output would name the staging folder.
        with contextlib.redirect_stdout(io.StringIO()), _saving_through_python():
            save(self.model, path, iteration=numbered)

    def resume(self, step: int, state: dict[str, Any]) -> None:
        super().resume(step, state)
        with preserve_random_state():
            for _ in range(step):
                next(self._batches)

    def _run_its_loop(self, steps: Steps) -> None:
        """A usage cap or a stop file waits for our checkpoint."""
        trainer, stock_batches = self._trainer, self._trainer.task.batches
        callback = trainer.training_callback
        stock_report = callback.on_train_loss_report

        def batches(*args: Any, **kwargs: Any) -> Iterator[Any]:
            iterator: Iterator[Any] = iter(stock_batches(*args, **kwargs))
            if kwargs.get("train"):
                self._batches = iterator
            return iterator

        def report(info: dict[str, Any]) -> None:
            try:
                stock_report(info)
            except (train.UsageCapReached, train.StopRequested) as cap:
                if trainer.accumulation.microsteps or not self.bar.is_ours:
                    raise  # Only its own state holds pending gradients.
                self.cap = cap
                steps.stop(str(cap))

        with patched(trainer.task, batches=batches), patched(callback, on_train_loss_report=report):
            _stock_train(trainer)


def _saving_through_python() -> contextlib.AbstractContextManager[Any]:
    """Make `mx.save_safetensors` write through a Python file, so that disk errors are `OSError`s.

    Given a path, MLX raises the same `RuntimeError` for a full disk as for any other failure.
    """
    stock_save = mx.save_safetensors

    def save(file: str | Path, arrays: Any, metadata: dict[str, str] | None = None) -> None:
        name = str(file).removesuffix(".safetensors") + ".safetensors"  # as MLX names it
        with atomic_file(Path(name)) as opened:
            stock_save(opened, arrays, metadata)

    return patched(mx, save_safetensors=save)


def _model_to_evaluate(trainer: Any, algorithm: str) -> VisionLanguageModel:
    if algorithm != "sft" or get_world_size() > 1:
        raise UsageError("mlx-vlm's runs have one only for SFT on one machine")
    if not trainer.eval_dataset:
        raise UsageError("there is no validation set")
    valid = SplitSource("the validation set", unit="row", rows=trainer.eval_dataset._data.dataset)
    return VisionLanguageModel(VlmModel(trainer), valid, trainer.train_dataset._data.dataset)


def _adapter_config(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    in_config = config.get("lora") if isinstance(config, dict) else getattr(config, "lora", None)
    return dict(getattr(model, "_vlm_adapter_config", None) or in_config or {})


_stock_train = train.Trainer.train


def _load(args: Any, settings: Settings, host: Host) -> None:
    """Let it load and prepare, and hand its training to the host."""
    if args.resume_state:
        problem = "--resume-state is mlx-vlm's own resume, which counts its steps anew"
        _run(args, settings, _relabelled(host.fall_back(problem)))
        return
    reports = _relabelled(host.reporter)
    reports.before_first_report = lambda: host.fall_back("this mlx-vlm trains in another way")

    def intercepted(trainer: Any) -> dict[str, Any]:
        training = _VlmTraining(trainer, reports, host, args.algorithm)
        host.protect(training)
        if training.cap is not None:
            raise training.cap
        return dict(trainer.log_history[-1] if trainer.log_history else {}, progress=1)

    with patched(train.Trainer, train=intercepted):
        _run(args, settings, reports)


def _run(args: Any, settings: Settings, callback: ReportCorrector) -> None:
    """Its own run, with its own resume. Raises `StopTraining` after one of its own stops."""
    stock_restore = train.restore_trainer_state

    def restore(*given: Any) -> Any:
        callback.offset, total = stock_restore(*given)
        return callback.offset, total

    with patched(train, restore_trainer_state=restore):
        last = train.run(args, settings, callback)
    if last.get("progress", 1) < 1:  # It returns quietly from a usage cap or a stop file.
        raise StopTraining("by a usage cap or a stop request")


TRAINER = TrainerIntegration(VlmTrainingConfig, FLAGS, _parse, _saving_in)
