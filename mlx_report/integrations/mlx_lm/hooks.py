"""mlx-lm's `lora` with our hooks. Each assumption is checked, and every patch is undone."""

import argparse
import contextlib
import types
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.training import (
    PARAMETERS,
    Loaded,
    TrainCall,
    sparing_empty_batches,
)
from mlx_report.integrations.patching import TrainerMismatchError, aliases, import_trainer, patched
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.utils.messages import print_line
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.training_callback import TrainingCallback

SUPPORTED_VERSION = "0.32"

lora = import_trainer("mlx_lm.lora", "mlx-lm")
trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

# Gets the test loss, and a function that measures it again on the same batches.
OnTest = Callable[[float, Callable[[], float]], None]

_CHATTER = ("print_lora_run_header", "print_trainable_parameters", "rprint")


def installed_version() -> str:
    return metadata.version("mlx-lm")


def check_compatibility() -> None:
    """Raises Mismatch if this mlx-lm lacks what the protections stand on."""
    for name, needed in PARAMETERS.items():
        if not hasattr(trainer, name):
            raise TrainerMismatchError(f"it has no {name}")
        for each in needed.split():
            if each not in get_signature(getattr(trainer, name)).parameters:
                raise TrainerMismatchError(f"its {name} takes no {each}")


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = lora.build_parser()
    return parser


def defaults() -> dict[str, Any]:
    return dict(lora.CONFIG_DEFAULTS)


def yaml_loader() -> Any:
    """mlx-lm's, which reads `1e-5` as a number."""
    return lora.yaml_loader


def registered_callbacks() -> Mapping[str, Callable[..., Any]]:
    """What mlx-lm's own `--report-to` can name."""
    from mlx_lm.tuner import callbacks

    return dict(callbacks.SUPPORT_CALLBACK)


def build_schedule(config: dict[str, Any]) -> Callable[[Any], Any]:
    """The learning rate at each optimizer update."""
    schedule: Callable[[Any], Any] = import_trainer("mlx_lm.tuner.utils", "mlx-lm").build_schedule(
        config
    )
    return schedule


class _Tripwire(TrainingCallback):
    """mlx-lm's callback in a protected run. It is reached only if our hook was passed by."""

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        raise TrainerMismatchError("its lora does not train through tuner.trainer.train")

    on_val_loss_report = on_train_loss_report  # type: ignore[assignment]


def _say(*words: Any, **_: Any) -> None:
    if get_rank() == 0:
        print_line(" ".join(map(str, words)))


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _NoDisplay(contextlib.nullcontext):  # type: ignore[type-arg]
    """Stands in for mlx-lm's own progress display, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _nothing


def run(settings: dict[str, Any], on_train: Callable[[TrainCall], None], on_test: OnTest) -> None:
    """Let mlx-lm load and prepare, and hand its training over to `on_train`.

    Raises:
        Mismatch: A hook did not fire, or not as expected. `run_plain` then gives stock's result.
    """
    check_compatibility()
    args, tripwire, stock_train = types.SimpleNamespace(**settings), _Tripwire(), trainer.train
    stock_load = getattr(lora, "load", None)
    seen: dict[str, Any] = {}

    def load(*given: Any, **named: Any) -> Any:
        loaded = stock_load(*given, **named)  # type: ignore[misc]
        seen["loaded"] = Loaded(loaded[1], identify_base(args.model, loaded[0]))
        return loaded

    def save_config(config: dict[str, Any], *_: Any, **__: Any) -> None:
        seen["config"] = config  # Written now, it would not match an earlier adapter's weights.

    def train(*given: Any, **named: Any) -> None:
        arguments = dict(zip(get_signature(stock_train).parameters, given, strict=False)) | named
        if seen.setdefault("arguments", arguments) is not arguments:
            raise TrainerMismatchError("its lora trains more than once")
        _check_call(arguments, tripwire, Path(args.adapter_path))
        config = dict(sorted(seen.get("config", vars(args)).items()))
        # Its `rprint` warns at every truncated batch; we count them once.
        with patched(trainer, TrainUI=_NoDisplay, rprint=_nothing):
            on_train(
                TrainCall(stock_train, arguments, seen.get("loaded", Loaded()), config, sources)
            )

    hooks = {"load": load, "save_config": save_config} | dict.fromkeys(_CHATTER, _nothing)
    present = {name: hook for name, hook in hooks.items() if hasattr(lora, name)}
    with (
        patched(lora, **present, **aliases(lora, stock_train, train)),
        patched(trainer, train=train),
        mlx_lm_data.reading_carefully(settings) as sources,
    ):
        _run(args, tripwire, on_test, sources)
    if args.train and "arguments" not in seen:
        raise TrainerMismatchError("its lora does not train through tuner.trainer.train")


def _check_call(arguments: dict[str, Any], tripwire: _Tripwire, adapter_path: Path) -> None:
    """Raises Mismatch for what can be neither passed on nor stood in for."""
    if not arguments.keys() >= {"model", "optimizer", "train_dataset", "args"}:
        raise TrainerMismatchError("its lora calls train in another way")
    if arguments.get("iterate_batches", trainer.iterate_batches) is not trainer.iterate_batches:
        raise TrainerMismatchError("its lora has batches of its own")
    if arguments.get("training_callback") not in (None, tripwire):
        raise TrainerMismatchError("its lora has a callback of its own")
    if Path(arguments["args"].adapter_file) != adapter_path / WEIGHTS_FILE:
        raise TrainerMismatchError(f"its lora does not save to {WEIGHTS_FILE}")


def run_plain(settings: dict[str, Any], callback: TrainingCallback | None, on_test: OnTest) -> None:
    """mlx-lm's own run, which needs no more than its callbacks."""
    with mlx_lm_data.reading_carefully(settings) as sources:
        _run(types.SimpleNamespace(**settings), callback, on_test, sources)


def _run(
    args: Any,
    callback: TrainingCallback | None,
    on_test: OnTest,
    sources: dict[str, mlx_lm_data.SplitSource],
) -> None:
    stock_evaluate, stock_test = trainer.evaluate, getattr(lora, "evaluate_model", None)

    def evaluate(*given: Any, **named: Any) -> Any:
        if "dataset" in named:
            named["dataset"] = mlx_lm_data.watched(named["dataset"], sources["test"], [])
        named, draws = sparing_empty_batches(stock_evaluate, named), np.random.get_state()

        def again() -> Any:
            np.random.set_state(draws)
            return stock_evaluate(
                *given, **{k: named[k] for k in named.keys() - {"progress_callback"}}
            )

        on_test(loss := stock_evaluate(*given, **named), again)
        return loss

    def test(*given: Any, **named: Any) -> Any:
        """Its own line is printed too, so that the result shows even if `evaluate` is passed by."""
        with (
            patched(lora, rprint=_say, **aliases(lora, stock_evaluate, evaluate)),
            patched(trainer, evaluate=evaluate),
        ):
            return stock_test(*given, **named)  # type: ignore[misc]

    # `lora.run` discards a callback that it is given, and asks this function for one.
    with patched(lora, evaluate_model=test, get_reporting_callbacks=lambda *_, **__: callback):
        lora.run(args, callback)
