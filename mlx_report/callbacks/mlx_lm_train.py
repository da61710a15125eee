"""Reporting from a library that calls mlx-lm's `train()` and takes no callback."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlx_report.callbacks.trainer_run import TrainerRun
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.patching import import_trainer, patched_everywhere
from mlx_report.integrations.trainer_reports import ReportCorrector
from mlx_report.utils.config import as_mapping
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.training_callback import StopTraining, TrainingCallback, get_exit_status
from mlx_report.utils.weights import get_trainable_weights, save_arrays

_MAX_SCHEDULE_STEPS = 1_000_000


class _Abort(BaseException):
    """Carries a `StopTraining` past a library that would catch it and train again."""

    def __init__(self, stop: StopTraining) -> None:
        self.stop = stop


class _Broadcast(TrainingCallback):
    """Passes each report to several callbacks."""

    def __init__(self, *callbacks: TrainingCallback | None) -> None:
        self._callbacks = [callback for callback in callbacks if callback is not None]

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_train_loss_report(train_info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_val_loss_report(val_info)


@contextlib.contextmanager
def patch_mlx_lm(reporter: TrainingCallback, *, keep_best: bool = True) -> Iterator[None]:
    """Report every call of mlx-lm's `train()` inside the block, whichever library makes it.

    Each call is a run. When a guard stops it early, the weights are saved and `train()` returns
    as it does after its last step.

    The run's config has the arguments of `train()` and the LoRA settings. With a schedule, its
    `learning_rate` is the schedule's peak.

    Args:
        reporter: A `Reporter`, or a chain of callbacks that has one.
        keep_best: Save the best weights in the run's folder.

    Raises:
        StopTraining: A guard found that the training diverged. It is raised at the end of the
            block, so that the library cannot catch it and train again.
    """
    run = TrainerRun(reporter, keep_best=keep_best)
    trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")
    compatibility.require(compatibility.TRAIN_FUNCTION)
    train = trainer.train
    signature = inspect.signature(train)

    def reported_train(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        _train_and_report(train, bound.arguments, run)

    reported_train.__signature__ = signature  # type: ignore[attr-defined]
    try:
        with patched_everywhere(train, reported_train):
            yield
    except _Abort as abort:
        raise abort.stop from None
    run.finish()  # This warns if the library never called `train()`.


def _train_and_report(
    train: Callable[..., Any], arguments: dict[str, Any], run: TrainerRun
) -> None:
    """Call mlx-lm's `train()` with its arguments by name, and record it as a run."""
    model = arguments["model"]
    settings = arguments["args"]
    run.start_training(model, _build_config(settings, arguments["optimizer"]))
    corrected = ReportCorrector(run, assumed_window=settings.steps_per_report)
    callback = _Broadcast(arguments["training_callback"], corrected)
    try:
        train(**arguments | {"training_callback": callback})
    except StopTraining as stop:
        if stop.status != "stopped":
            run.finish(*get_exit_status(stop))
            raise _Abort(stop) from None
        if get_rank() == 0:
            save_arrays(Path(settings.adapter_file), get_trainable_weights(model))
        run.finish(*get_exit_status(stop))
    except BaseException as error:
        run.finish(*get_exit_status(error))  # The library may catch it.
        raise
    else:
        run.finish()


def _build_config(settings: Any, optimizer: Any) -> dict[str, Any]:
    """Return the settings of a call of `train()`."""
    config = dict(as_mapping(settings))
    del config["adapter_file"]
    config["optimizer"] = type(optimizer).__name__.lower()
    learning_rate = _find_peak_learning_rate(optimizer, settings.iters)
    if learning_rate is not None:
        # The optimizer holds it in float32, which would turn 1e-4 into 9.9999997e-05.
        config["learning_rate"] = float(f"{learning_rate:.6g}")
    return config


def _find_peak_learning_rate(optimizer: Any, iters: int) -> float | None:
    """Return the learning rate or, as Transformers means by that setting, its schedule's peak."""
    import mlx.core as mx

    if "learning_rate" not in optimizer.state:
        return None
    schedule = optimizer._schedulers.get("learning_rate")
    if schedule is None:
        return float(optimizer.learning_rate)
    try:
        return float(mx.vmap(schedule)(mx.arange(min(iters, _MAX_SCHEDULE_STEPS))).max())
    except Exception:  # A schedule may be any function, and reporting must not end the training.
        return None
