"""Run mlx-vlm's trainer under our launcher. Every patch is undone on exit."""

import argparse
import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_report.integrations.flags import add_flags, get_launcher_flags
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.integrations.mlx_vlm.model import VlmModel
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.integrations.sweep_trial import SweepTrial
from mlx_report.integrations.tqdm_hook import TqdmHook, TqdmTraining
from mlx_report.integrations.trainer_protocol import (
    StartJob,
    StepIterator,
    TrainerIntegration,
    TrainingHost,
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

_original_train = train.Trainer.train

Settings = Any  # one of mlx-vlm's dataclasses; which one depends on the task and the algorithm

EXAMPLE = "mlx_report vlm --model MODEL --data DIR --output-path adapters --report-to tensorboard"
# mlx-vlm has its own time limit under the same flag.
FLAGS = {
    flag: keywords
    for flag, keywords in get_launcher_flags("vlm").items()
    if flag != "--max-minutes"
}


def _parse_and_start(argv: list[str], stored: dict[str, Any], start: StartJob) -> None:
    """Let mlx-vlm parse the command line, on top of the stored settings, and start the job."""
    original_build_parser = train.build_parser
    original_run = train.run

    def build_parser(*args: Any, **kwargs: Any) -> Any:
        parser = original_build_parser(*args, **kwargs)
        # mlx-lm's aliases do not apply: here `--adapter-path` loads weights, and YAML is flat.
        add_flags(parser, FLAGS, EXAMPLE, aliases={"lr": "learning_rate", "rank": "lora_rank"})
        parser.set_defaults(**stored)
        trial = SweepTrial(parser, sections=(), is_resuming=bool(stored))
        original_parse_args = parser.parse_args

        def parse_args(arguments: list[str]) -> Any:
            parsed = original_parse_args(trial.rewrite_arguments(arguments))
            vars(parsed).update(trial.get_changes(vars(parsed)))
            return parsed

        parser.parse_args = parse_args
        return parser

    def run(args: argparse.Namespace, settings: Settings) -> None:
        training_config = replace(VlmTrainingConfig.from_values(vars(args)), max_minutes=None)
        args.notify = None  # mlx-vlm may save its arguments, and this one is a secret.
        job = TrainingJob(
            training_config=training_config,
            weights=Path(settings.adapter_file),
            load=functools.partial(_load_and_train, args, settings),
        )
        with patched(train, run=original_run):
            start(job)

    # These two decide which flags exist, before the parser looks at any default.
    mode_flags = [f"--{name}={stored[name]}" for name in ("task", "algorithm") if stored.get(name)]
    with patched(train, build_parser=build_parser, run=run):
        train.main([*mode_flags, *argv])


def _get_output_settings(training_config: TrainingConfig, folder: Path) -> dict[str, str]:
    """Return the settings that make mlx-vlm save its weights in `folder`."""
    return {"output_path": str(folder / Path(training_config.adapter_file).name)}


def _make_corrector(callback: TrainingCallback) -> ReportCorrector:
    """Wrap a callback, so that it gets mlx-vlm's reports corrected and on every rank."""
    corrector = ReportCorrector(callback, assumed_window=None)
    corrector.train_report_on_all_ranks = True  # type: ignore[attr-defined]
    return corrector


class _VlmTraining(TqdmTraining):
    """An mlx-vlm `Trainer`, intercepted just before its `train` method runs.

    Attributes:
        deferred_stop: The exception for one of mlx-vlm's own stops, to raise after we have saved.
    """

    def __init__(
        self, trainer: Any, corrector: ReportCorrector, host: TrainingHost, algorithm: str
    ) -> None:
        super().__init__(
            model=trainer.model,
            optimizer=trainer.optimizer,
            adapter_config=_get_adapter_config(trainer.model),
            total=trainer.args.iters,
            save_every=trainer.args.steps_per_save,
            steps_per_update=trainer.args.gradient_accumulation_steps,
            package="mlx-vlm",
            hook=TqdmHook(engine, trainer.args),
            corrector=corrector,
            host=host,
            # The online algorithms keep rollouts, which our checkpoints do not hold.
            resumes_exactly=algorithm not in ("grpo", "ppo"),
            model_to_evaluate=lambda: _get_model_to_evaluate(trainer, algorithm),
            start=self._run_trainer_loop,
        )
        self.deferred_stop: Exception | None = None
        self._trainer = trainer
        self._batches: Iterator[Any] = iter(())

    def write_files(self, folder: Path, numbered: int | None, config: dict[str, Any]) -> None:
        """Write the adapter's files with mlx-vlm's own save function."""
        save = self._trainer.task.save_weights or engine.save_trainable_weights
        path = folder / Path(self._trainer.args.adapter_file).name
        # Its output would name the staging folder.
        with contextlib.redirect_stdout(io.StringIO()), _save_through_python_files():
            save(self.model, path, iteration=numbered)

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Restore the running totals, and skip the batches that were already trained on."""
        super().resume(step, state)
        with preserve_random_state():
            for _ in range(step):
                next(self._batches)

    def _run_trainer_loop(self, steps: StepIterator) -> None:
        """Run mlx-vlm's loop, and defer a usage cap or a stop file until we have saved."""
        trainer = self._trainer
        callback = trainer.training_callback
        original_batches = trainer.task.batches
        original_report = callback.on_train_loss_report

        def batches(*args: Any, **kwargs: Any) -> Iterator[Any]:
            iterator: Iterator[Any] = iter(original_batches(*args, **kwargs))
            if kwargs.get("train"):
                self._batches = iterator
            return iterator

        def report(info: dict[str, Any]) -> None:
            try:
                original_report(info)
            except (train.UsageCapReached, train.StopRequested) as stop:
                if trainer.accumulation.microsteps or not self.hook.is_active:
                    raise  # Only mlx-vlm's own saved state holds pending gradients.
                self.deferred_stop = stop
                steps.stop(str(stop))

        with patched(trainer.task, batches=batches), patched(callback, on_train_loss_report=report):
            _original_train(trainer)


def _save_through_python_files() -> contextlib.AbstractContextManager[Any]:
    """Make `mx.save_safetensors` write through a Python file, so that disk errors are `OSError`s.

    Given a path, MLX raises the same `RuntimeError` for a full disk as for any other failure.
    """
    original_save = mx.save_safetensors

    def save(file: str | Path, arrays: Any, metadata: dict[str, str] | None = None) -> None:
        name = str(file).removesuffix(".safetensors") + ".safetensors"  # as MLX names it
        with atomic_file(Path(name)) as stream:
            original_save(stream, arrays, metadata)

    return patched(mx, save_safetensors=save)


def _get_model_to_evaluate(trainer: Any, algorithm: str) -> VisionLanguageModel:
    """Return the trainer's model and data, or raise UsageError if the run can get no verdict."""
    if algorithm != "sft" or get_world_size() > 1:
        raise UsageError("mlx-vlm runs are evaluated only for SFT on one machine")
    if not trainer.eval_dataset:
        raise UsageError("there is no validation set")
    valid = SplitSource("the validation set", unit="row", rows=trainer.eval_dataset._data.dataset)
    return VisionLanguageModel(
        vlm=VlmModel(trainer), valid=valid, train=trainer.train_dataset._data.dataset
    )


def _get_adapter_config(model: Any) -> dict[str, Any]:
    """Return the LoRA settings that mlx-vlm has stored on the model or in its config."""
    config = getattr(model, "config", None)
    lora = config.get("lora") if isinstance(config, dict) else getattr(config, "lora", None)
    return dict(getattr(model, "_vlm_adapter_config", None) or lora or {})


def _load_and_train(args: Any, settings: Settings, host: TrainingHost) -> None:
    """Let mlx-vlm load the model and the data, and hand its training to the host."""
    if args.resume_state:
        problem = "--resume-state uses mlx-vlm's own resume, which restarts the step count"
        _run_mlx_vlm(args, settings, _make_corrector(host.fall_back(problem)))
        return
    corrector = _make_corrector(host.reporter)
    corrector.before_first_report = lambda: host.fall_back(
        "this version of mlx-vlm has an unsupported training loop"
    )

    def train_protected(trainer: Any) -> dict[str, Any]:
        training = _VlmTraining(trainer, corrector, host, algorithm=args.algorithm)
        host.protect(training)
        if training.deferred_stop is not None:
            raise training.deferred_stop
        last_report = trainer.log_history[-1] if trainer.log_history else {}
        return dict(last_report, progress=1)

    with patched(train.Trainer, train=train_protected):
        _run_mlx_vlm(args, settings, corrector)


def _run_mlx_vlm(args: Any, settings: Settings, corrector: ReportCorrector) -> None:
    """Call mlx-vlm's `run`, and offset the reported steps if it restores its own state.

    Raises:
        StopTraining: mlx-vlm stopped at a usage cap or a stop file.
    """
    original_restore = train.restore_trainer_state

    def restore(*restore_args: Any) -> Any:
        steps_done, total = original_restore(*restore_args)
        corrector.offset = steps_done
        return steps_done, total

    with patched(train, restore_trainer_state=restore):
        last_report = train.run(args, settings, corrector)
    if last_report.get("progress", 1) < 1:  # After such a stop, it returns without an error.
        raise StopTraining("by a usage cap or a stop request")


TRAINER = TrainerIntegration(
    training_config=VlmTrainingConfig,
    flags=FLAGS,
    parse=_parse_and_start,
    get_output_settings=_get_output_settings,
)
