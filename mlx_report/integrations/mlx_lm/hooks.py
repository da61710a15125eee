"""Run `mlx_lm.lora` with our hooks. Each assumption is checked, and every patch is undone."""

import argparse
import contextlib
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.compatibility import TrainerMismatchError
from mlx_report.integrations.mlx_lm.training import LoadResult, TrainCall, with_empty_batch_guard
from mlx_report.integrations.patching import import_trainer, map_aliases, patched
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.utils.messages import print_line
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.training_callback import TrainingCallback

lora = import_trainer("mlx_lm.lora", "mlx-lm")
trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

# Receives the test loss, and a function that computes it again on the same batches.
OnTest = Callable[[float, Callable[[], float]], None]

_PRINT_FUNCTIONS = ("print_lora_run_header", "print_trainable_parameters", "rprint")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `mlx_lm.lora`, without our flags.

    Raises:
        TrainerMismatchError: This mlx-lm cannot be launched at all.
    """
    compatibility.require(compatibility.LAUNCHER)
    parser: argparse.ArgumentParser = lora.build_parser()
    return parser


def get_defaults() -> dict[str, Any]:
    """Return a copy of mlx-lm's default settings."""
    return dict(lora.CONFIG_DEFAULTS)


def get_yaml_loader() -> Any:
    """Return mlx-lm's YAML loader, which reads `1e-5` as a number."""
    return lora.yaml_loader


def get_registered_callbacks() -> Mapping[str, Callable[..., Any]]:
    """Return the callbacks that mlx-lm's own `--report-to` accepts, by name."""
    from mlx_lm.tuner import callbacks

    return dict(callbacks.SUPPORT_CALLBACK)


def build_schedule(config: dict[str, Any]) -> Callable[[Any], Any]:
    """Build the function from an optimizer update's number to its learning rate."""
    tuner_utils = import_trainer("mlx_lm.tuner.utils", "mlx-lm")
    schedule: Callable[[Any], Any] = tuner_utils.build_schedule(config)
    return schedule


class _MissedHookDetector(TrainingCallback):
    """A callback that raises on any report. It gets one only if mlx-lm bypassed our hook."""

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        raise TrainerMismatchError("its lora module does not call tuner.trainer.train")

    on_val_loss_report = on_train_loss_report  # type: ignore[assignment]


def _print_on_rank_zero(*words: Any, **_: Any) -> None:
    if get_rank() == 0:
        print_line(" ".join(map(str, words)))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _NullProgressDisplay(contextlib.nullcontext):  # type: ignore[type-arg]
    """Replaces mlx-lm's own progress display, and shows nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _do_nothing


def run(settings: dict[str, Any], on_train: Callable[[TrainCall], None], on_test: OnTest) -> None:
    """Let mlx-lm load the model and the data, and call `on_train` in place of its `train`.

    Raises:
        TrainerMismatchError: A hook was not called, or not as expected. `run_plain` then gives the
            same result as plain mlx-lm.
    """
    compatibility.require(compatibility.TRAINING_LOOP)
    args = types.SimpleNamespace(**settings)
    detector = _MissedHookDetector()
    original_train = trainer.train
    original_load = getattr(lora, "load", None)
    load_result = LoadResult()
    adapter_config = vars(args)
    has_trained = False

    def load(*positional: Any, **kwargs: Any) -> Any:
        nonlocal load_result
        loaded = original_load(*positional, **kwargs)  # type: ignore[misc]
        load_result = LoadResult(tokenizer=loaded[1], base=identify_base(args.model, loaded[0]))
        return loaded

    def save_config(config: dict[str, Any], *_: Any, **__: Any) -> None:
        nonlocal adapter_config
        # If it were written now, it would not match an earlier adapter's weights.
        adapter_config = config

    def train(*positional: Any, **kwargs: Any) -> None:
        nonlocal has_trained
        if has_trained:
            raise TrainerMismatchError("its lora module calls train() more than once")
        has_trained = True
        names = get_signature(original_train).parameters
        arguments = dict(zip(names, positional, strict=False)) | kwargs
        _check_train_arguments(arguments, detector, Path(args.adapter_path))
        call = TrainCall(
            train=original_train,
            arguments=arguments,
            load_result=load_result,
            adapter_config=dict(sorted(adapter_config.items())),
            sources=sources,
        )
        # mlx-lm's `rprint` warns at every truncated batch. We count those once.
        with patched(trainer, TrainUI=_NullProgressDisplay, rprint=_do_nothing):
            on_train(call)

    hooks = {"load": load, "save_config": save_config} | dict.fromkeys(
        _PRINT_FUNCTIONS, _do_nothing
    )
    applicable_hooks = {name: hook for name, hook in hooks.items() if hasattr(lora, name)}
    with (
        patched(lora, **applicable_hooks, **map_aliases(lora, original_train, train)),
        patched(trainer, train=train),
        mlx_lm_data.patch_data_loading(settings) as sources,
    ):
        _run_lora(args, detector, on_test, sources)
    if args.train and not has_trained:
        raise TrainerMismatchError("its lora module does not call tuner.trainer.train")


def _check_train_arguments(
    arguments: dict[str, Any], detector: _MissedHookDetector, adapter_path: Path
) -> None:
    """Raise TrainerMismatchError if `train` got an argument that we cannot pass on or replace."""
    if not arguments.keys() >= {"model", "optimizer", "train_dataset", "args"}:
        raise TrainerMismatchError("its lora module calls train() in an unsupported way")
    if arguments.get("iterate_batches", trainer.iterate_batches) is not trainer.iterate_batches:
        raise TrainerMismatchError("its lora module passes its own batch iterator")
    if arguments.get("training_callback") not in (None, detector):
        raise TrainerMismatchError("its lora module passes its own callback")
    if Path(arguments["args"].adapter_file) != adapter_path / WEIGHTS_FILE:
        raise TrainerMismatchError(f"its lora module does not save to {WEIGHTS_FILE}")


def run_plain(settings: dict[str, Any], callback: TrainingCallback | None, on_test: OnTest) -> None:
    """Let mlx-lm run its own training loop, and report to `callback`."""
    with mlx_lm_data.patch_data_loading(settings) as sources:
        _run_lora(types.SimpleNamespace(**settings), callback, on_test, sources)


def _run_lora(
    args: Any,
    callback: TrainingCallback | None,
    on_test: OnTest,
    sources: dict[str, mlx_lm_data.SplitSource],
) -> None:
    """Call `mlx_lm.lora.run` with our callback, and pass its test loss to `on_test`."""
    original_evaluate = trainer.evaluate
    original_test = getattr(lora, "evaluate_model", None)

    def evaluate(*positional: Any, **kwargs: Any) -> Any:
        if "dataset" in kwargs:
            kwargs["dataset"] = mlx_lm_data.track_row_access(kwargs["dataset"], sources["test"], [])
        kwargs = with_empty_batch_guard(original_evaluate, kwargs)
        random_state = np.random.get_state()

        def evaluate_again() -> Any:
            np.random.set_state(random_state)
            quiet_kwargs = {key: kwargs[key] for key in kwargs.keys() - {"progress_callback"}}
            return original_evaluate(*positional, **quiet_kwargs)

        loss = original_evaluate(*positional, **kwargs)
        on_test(loss, evaluate_again)
        return loss

    def test(*positional: Any, **kwargs: Any) -> Any:
        evaluate_hooks = map_aliases(lora, original_evaluate, evaluate)
        # mlx-lm's own line is printed too, so the result shows even if it bypasses `evaluate`.
        with (
            patched(lora, rprint=_print_on_rank_zero, **evaluate_hooks),
            patched(trainer, evaluate=evaluate),
        ):
            return original_test(*positional, **kwargs)  # type: ignore[misc]

    # `lora.run` discards the callback that it is given, and asks this function for one.
    with patched(lora, evaluate_model=test, get_reporting_callbacks=lambda *_, **__: callback):
        lora.run(args, callback)
