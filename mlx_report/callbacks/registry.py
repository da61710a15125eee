"""Building callbacks from the names in `--report-to`, as `mlx_lm.tuner.callbacks` does."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_report.callbacks.reporter import Reporter
from mlx_report.callbacks.swanlab import SwanLabCallback
from mlx_report.callbacks.tensorboard import TensorBoardCallback
from mlx_report.callbacks.unused_warning import disable_exit_warning
from mlx_report.callbacks.wandb import WandBCallback
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.integrations.trackers.registry import (
    ReportTo,
    check_tracker_names,
    parse_report_to,
    resolve_trackers,
)

_BUILT_IN_CALLBACKS = (WandBCallback, SwanLabCallback, TensorBoardCallback)

# Callback factories by name, as in mlx-lm's table of the same name. Users may add to it.
SUPPORT_CALLBACK: dict[str, Callable[..., Any]] = {
    "wandb": WandBCallback,
    "swanlab": SwanLabCallback,
    "tensorboard": TensorBoardCallback,
}


def build_reporter(
    report_to: ReportTo, others: Mapping[str, Callable[..., Any]], **options: Any
) -> Reporter:
    """Build a launcher's reporter, which wraps any third-party callbacks that are named.

    Args:
        report_to: Trackers, and the names of trackers or of registered callbacks.
        others: The trainer's own callback factories, by name. `SUPPORT_CALLBACK` takes precedence.
        **options: Keywords for `Reporter`. The callbacks get those that mlx-lm would pass them.
    """
    factories = {
        name.lower(): factory
        for name, factory in {**others, **SUPPORT_CALLBACK}.items()
        if factory not in _BUILT_IN_CALLBACKS
    }
    requested = parse_report_to(report_to)
    check_tracker_names((name for name in requested if isinstance(name, str)), factories)
    callback_factories = []
    trackers = []
    for name in requested:
        if isinstance(name, str) and name in factories:
            callback_factories.append(factories[name])
        else:
            trackers.append(name)
    # A callback may log to an SDK's run, which then has to be in this process.
    has_callbacks = bool(callback_factories) or options.get("wrapped_callback") is not None
    reporter = Reporter(trackers, **options, companion=not has_callbacks)
    link = reporter.chain_link
    # A launcher keeps its own page, and needs no second process for that.
    link.settings = dataclasses.replace(link.settings, config_is_final=True, wants_page=False)
    disable_exit_warning()  # A launcher that does not train explains why by itself.
    for factory in callback_factories:
        reporter.wrapped_callback = factory(
            project_name=options["project_name"],
            log_dir=os.fspath(options["log_dir"]),
            config=options["config"],
            wrapped_callback=reporter.wrapped_callback,
        )
    return reporter


def get_reporting_callbacks(
    report_to: str | Sequence[str] | None = None,
    project_name: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    config: Any = None,
) -> Any:
    """Return a chain of the named callbacks, the last outermost, or None if there are none.

    Raises:
        ValueError: A name is unknown.
        ImportError: A tracker's SDK is not installed.
    """
    requested = parse_report_to(report_to)
    check_tracker_names((name for name in requested if isinstance(name, str)), SUPPORT_CALLBACK)
    factories = [
        SUPPORT_CALLBACK.get(name) if isinstance(name, str) else None for name in requested
    ]
    # Third-party callbacks may start in their constructors, so our trackers are all checked first.
    resolve_trackers(
        name
        for name, factory in zip(requested, factories, strict=True)
        if factory is None or factory in _BUILT_IN_CALLBACKS
    )
    callback = None
    for name, factory in zip(requested, factories, strict=True):
        options = {"project_name": project_name, "log_dir": log_dir, "config": config}
        if factory is None:
            callback = Reporter(name, **options, wrapped_callback=callback)
        else:
            callback = factory(**options, wrapped_callback=callback)
    return callback


def register() -> None:
    """Make mlx-lm's `--report-to` use these callbacks, `tensorboard` included, in this process."""
    compatibility.require(compatibility.CALLBACK_TABLE)
    from mlx_lm.tuner import callbacks

    callbacks.SUPPORT_CALLBACK.update(SUPPORT_CALLBACK)
