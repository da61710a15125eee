"""The callback for `transformers.Trainer` and trainers with its hooks, such as Unsloth's.

It imports neither Transformers nor torch.
"""

import math
from collections.abc import Callable
from typing import Any

from mlx_report.callbacks.protection.resuming import TrainerCheckpoint
from mlx_report.callbacks.trainer_run import TrainerRun, is_mlx_model
from mlx_report.runs.importers.trainer_state import is_step_metric, rename_metric
from mlx_report.utils.config import as_mapping
from mlx_report.utils.metrics import MonitoredMetric, infer_mode
from mlx_report.utils.training_callback import StopTraining, TrainingCallback, get_exit_status

_SETTING_NAMES = {
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accumulation_steps",
    "optim": "optimizer",
}
# `iters` replaces the first. The others would make every two runs differ in `compare`.
_SKIPPED_SETTINGS = ("max_steps", "output_dir", "logging_dir", "run_name", "report_to")


class TransformersCallback:
    """Reports a training by `transformers.Trainer` or by Unsloth's `MLXTrainer`.

    Each call of `train()` is a run, with the trainer's settings as its config, or continues the run
    whose checkpoint it resumes from. A guard in the reporter's chain, such as `EarlyStopping`,
    stops the trainer through its `control`. A training that ends before its last step is `stopped`.

    The config has `batch_size`, `iters`, `grad_accumulation_steps` and `optimizer` under mlx-lm's
    names, and Unsloth's LoRA settings. The reporter's own `config` and `monitor` take precedence.
    A `loss` of 0 with a NaN `grad_norm` is logged as NaN, because Transformers hides NaN losses.

    The run that saved a checkpoint is the one in `log_dir` that has the checkpoint's last loss. A
    new run begins at the checkpoint's step instead if a setting other than the length has changed,
    or if `with reporter:` or `evaluate()` has already opened one.

    A trainer does not tell its callbacks about an exception. The run therefore stays open until the
    program exits, a `with reporter:` block ends, or the next `train()` begins. It is then `failed`,
    or `interrupted` after Ctrl-C or if the program caught the exception.

    Args:
        reporter: A `Reporter`, or a chain of callbacks that has one.
        keep_best: Save the best weights of an MLX model in the run's folder.
    """

    def __init__(self, reporter: TrainingCallback, *, keep_best: bool = True) -> None:
        self._run = TrainerRun(reporter, keep_best=keep_best)
        self._is_started = False
        self._has_validated = False
        self._stop: StopTraining | None = None
        self._final_step: int | None = None  # the step of the model's weights after training
        self._steps_trained = 0

    def __getattr__(self, name: str) -> Callable[..., None]:
        # Transformers calls every hook that it has, and adds more from time to time.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start a run, or continue one."""
        self._stop = None
        self._final_step = None
        model = kwargs.get("model")
        if _should_report(state, model):
            config = _build_config(args, state, model)
            self._run.start_training(model, config, _find_monitor(args), _find_checkpoint(state))
            self._is_started = True
            self._has_validated = any(map(_is_validation, state.log_history))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the trainer's logs under this package's names, and let the guards see them."""
        logs = kwargs.get("logs") or {}
        model = kwargs.get("model")
        if not _should_report(state, model):
            return
        values = {rename_metric(key): logs[key] for key in logs if is_step_metric(key)}
        # Only the summary at the end has `train_loss`, which is then the mean of the whole run.
        if "train_loss" in logs or not values:
            return
        if _has_hidden_nan_loss(args, logs):
            values["train_loss"] = math.nan
        if self._final_step is not None and state.global_step != self._steps_trained:
            # Another trainer has this callback now, and evaluates before it trains.
            self._final_step = None
            self._is_started = False
        if self._final_step is not None:
            self._log_after_training(values, self._final_step)
            return
        if not self._is_started:  # `evaluate()` was called before `train()`.
            self._run.start(model, _build_config(args, state, model), _find_monitor(args))
            self._is_started = True
        try:
            self._report(values, state.global_step)
        except StopTraining as stop:
            # A diverged model must not be saved, and torch's other ranks cannot see our `control`.
            is_torch_job = not is_mlx_model(model) and getattr(args, "world_size", 1) > 1
            if stop.status != "stopped" or is_torch_job:
                self._run.finish(*get_exit_status(stop))
                raise
            self._stop = stop
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Finish the run."""
        if not self._is_started:
            return
        self._steps_trained = state.global_step
        self._final_step = state.global_step
        if args.load_best_model_at_end and state.best_global_step is not None:
            self._final_step = state.best_global_step
        if self._stop is None and state.global_step < state.max_steps:
            self._stop = StopTraining(
                f"the trainer stopped at step {state.global_step:,} of {state.max_steps:,}"
            )
        self._run.finish(*get_exit_status(self._stop))

    def _report(self, values: dict[str, Any], step: int) -> None:
        if "train_loss" in values:
            self._run.on_train_loss_report(values | {"iteration": step})
        elif any(key.startswith("val_") for key in values):
            self._has_validated = True
            values.pop("epoch", None)  # The training report of this step has it.
            self._run.on_val_loss_report(values | {"iteration": step})
        else:
            self._run.log(values, step)

    def _log_after_training(self, values: dict[str, Any], step: int) -> None:
        """Record an evaluation of the final model, apart from the validation curve.

        `evaluate(test_set)` has the same keys as a validation, although its data differ.
        """
        values.pop("epoch", None)
        if self._has_validated:
            values = {
                key.replace("val_", "final_", 1) if key.startswith("val_") else key: value
                for key, value in values.items()
            }
        self._run.log(values, step)


def _should_report(state: Any, model: Any) -> bool:
    """Return whether this process reports. The ranks of an MLX job share one run."""
    return bool(state.is_world_process_zero) or is_mlx_model(model)


def _is_validation(logs: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") for key in logs)


def _has_hidden_nan_loss(args: Any, logs: dict[str, Any]) -> bool:
    """Return whether no loss since the last log was finite. By default, Transformers logs 0."""
    is_filtered = getattr(args, "logging_nan_inf_filter", False)
    return is_filtered and logs.get("loss") == 0 and math.isnan(logs.get("grad_norm") or 0)


def _find_checkpoint(state: Any) -> TrainerCheckpoint | None:
    """Describe the checkpoint that a starting trainer has loaded, if it has."""
    if not state.global_step:
        return None
    last_loss = None
    for logs in state.log_history:
        for key in logs:
            if key.endswith("loss") and is_step_metric(key) and math.isfinite(logs[key]):
                last_loss = (rename_metric(key), logs["step"], logs[key])
    return TrainerCheckpoint(step=state.global_step, last_loss=last_loss)


def _build_config(args: Any, state: Any, model: Any) -> dict[str, Any]:
    """Return the trainer's settings, under mlx-lm's names where it has them."""
    settings = args.to_dict() if hasattr(args, "to_dict") else as_mapping(args)
    config = {
        _SETTING_NAMES.get(name, name): value
        for name, value in settings.items()
        if name not in _SKIPPED_SETTINGS and not name.startswith("_")
    }
    if state.max_steps > 0:
        config["iters"] = state.max_steps
    # The second is where Unsloth keeps it.
    base_model = getattr(model, "name_or_path", None) or getattr(model, "_hf_repo", None)
    if base_model:
        config["model"] = str(base_model)
    return config


def _find_monitor(args: Any) -> MonitoredMetric | None:
    """Return the trainer's `metric_for_best_model`, under this package's name for it."""
    name = args.metric_for_best_model
    if not name:
        return None
    key = rename_metric("eval_" + name.removeprefix("eval_"))
    if args.greater_is_better is None:
        return MonitoredMetric(key, infer_mode(key) or "max")
    return MonitoredMetric(key, "max" if args.greater_is_better else "min")
