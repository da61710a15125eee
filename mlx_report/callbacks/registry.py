"""Our callbacks in mlx-lm's own table.

The interface of `mlx_lm.tuner.callbacks`, as presets of `Reporter`.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_report.callbacks.reporter import Reporter
from mlx_report.callbacks.swanlab import SwanLabCallback
from mlx_report.callbacks.tensorboard import TensorBoardCallback
from mlx_report.callbacks.unused import note_accounted_for
from mlx_report.callbacks.wandb import WandBCallback
from mlx_report.integrations.trackers.registry import (
    ReportTo,
    check_tracker_names,
    parse_report_to,
    resolve_trackers,
)

_PRESETS = (WandBCallback, SwanLabCallback, TensorBoardCallback)

SUPPORT_CALLBACK: dict[str, Callable[..., Any]] = {
    "wandb": WandBCallback,
    "swanlab": SwanLabCallback,
    "tensorboard": TensorBoardCallback,
}


def build_reporter(
    report_to: ReportTo, others: Mapping[str, Callable[..., Any]], **options: Any
) -> Reporter:
    """A reporter for names of trackers, and of callbacks that were added to a table.

    Args:
        others: A trainer's own table. Ours comes first, and so do the names of our trackers.
        options: `Reporter`'s keywords. Those that a callback takes are passed to it too.
    """
    table = {**others, **SUPPORT_CALLBACK}
    makers = {name.lower(): maker for name, maker in table.items() if maker not in _PRESETS}
    wanted = parse_report_to(report_to)
    check_tracker_names((name for name in wanted if isinstance(name, str)), makers)
    callbacks = [makers[name] for name in wanted if isinstance(name, str) and name in makers]
    trackers = [name for name in wanted if not (isinstance(name, str) and name in makers)]
    # A callback may log to an SDK's run, which then has to be in this process.
    is_alone = not callbacks and options.get("wrapped_callback") is None
    reporter = Reporter(trackers, **options, companion=is_alone)
    link = reporter.chain_link
    link.settings = dataclasses.replace(link.settings, config_is_final=True)
    note_accounted_for()  # A launcher says for itself why it does not train.
    for maker in callbacks:
        reporter.wrapped_callback = maker(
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
    """A chain of the named callbacks with the last outermost, or None if none is named.

    Raises:
        ValueError: A name is unknown.
        ImportError: A tracker's SDK is not installed.
    """
    wanted = parse_report_to(report_to)
    check_tracker_names((name for name in wanted if isinstance(name, str)), SUPPORT_CALLBACK)
    # Other people's callbacks may start in their constructors, so ours are all checked first.
    makers = [SUPPORT_CALLBACK.get(name) if isinstance(name, str) else None for name in wanted]
    resolve_trackers(
        name for name, maker in zip(wanted, makers, strict=True) if maker in (None, *_PRESETS)
    )
    callback = None
    for name, maker in zip(wanted, makers, strict=True):
        options = {"project_name": project_name, "log_dir": log_dir, "config": config}
        if maker is None:
            callback = Reporter(name, **options, wrapped_callback=callback)
        else:
            callback = maker(**options, wrapped_callback=callback)
    return callback


def register() -> None:
    """Make mlx-lm's `--report-to` use these callbacks, `tensorboard` included, in this process."""
    from mlx_lm.tuner import callbacks

    callbacks.SUPPORT_CALLBACK.update(SUPPORT_CALLBACK)
