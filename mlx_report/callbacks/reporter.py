"""`Reporter`, the callback that records a run and sends it to trackers.

It guarantees that:

- A report is in the run's journal, an append-only file, when the call returns.
- Reporting never changes, stalls or ends training. Only a wrapped callback can.
- Reporters that wrap one another share one run, and each tracker gets each record once.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from mlx_report.callbacks.chaining import (
    ChainLink,
    drop_repeated_values,
    forward_report,
    forwarding,
    repeating_report,
)
from mlx_report.callbacks.delivery.notifications import parse_targets
from mlx_report.callbacks.run_setup import ReporterSettings
from mlx_report.integrations.trackers.registry import ReportTo, parse_report_to, resolve_trackers
from mlx_report.runs.labels import parse_tags
from mlx_report.runs.media import convert_visuals
from mlx_report.utils.arrays import to_number, to_step
from mlx_report.utils.config import as_mapping
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_TEXT_LENGTH
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import Mode, MonitoredMetric
from mlx_report.utils.ranks import Group
from mlx_report.utils.training_callback import (
    STATUSES,
    Status,
    StopTraining,
    TrainingCallback,
    get_exit_status,
)

# W&B's limits.
_MAX_LABEL_LENGTH = 128
_MAX_JOB_TYPE_LENGTH = 64

_REPORTING_METHODS = ("log", "on_train_loss_report", "on_val_loss_report")
_CALLBACK_METHODS = (
    "on_train_loss_report",
    "on_val_loss_report",
    "on_run_start",
    "flush",
    "finish",
)


class Reporter(TrainingCallback):
    """Records a run in a journal under `<log_dir>/runs/`, and sends it on to trackers.

    Use it in a `with` block, so that the run records how it ended. Otherwise the first report
    starts the run, and the program's exit finishes it. An uncaught exception or a nonzero exit code
    then marks it as failed or interrupted. Python 3.11 exposes the code of `sys.exit(3)`, but not
    that of `raise SystemExit(3)`. A notebook does not exit, so it needs `with` or `finish`.

    Reporters that wrap one another share one run. It is in the folder of the outermost one, unless
    another has already started it.

    Args:
        report_to: Tracker names, as a comma list or a sequence, and `Tracker` objects.
        project_name: The project name, for trackers that have projects.
        log_dir: The folder for the runs. By default, the working directory.
        config: A dict, dataclass or Namespace, read when the run starts.
        name: The run's name. By default, the last part of `log_dir`.
        wrapped_callback: A callback that gets each hook's dict after it is in the journal. It runs
            on the calling thread, and its exceptions propagate. `flush` and `finish` reach it too.
        finish_timeout: Seconds without progress after which a tracker is no longer waited for.
        system_interval: Seconds between samples of system metrics. None turns them off.
        group: A name under which trackers group related runs, such as "ablation". Or else the
            `mx.distributed` group that shares the run, which by default is the whole job.
        distributed: False if only one rank of a distributed job creates this reporter.
        monitor: The metric that decides which weights are best, and ranks the run. By default, the
            validation loss or another held-out metric with a common name.
        mode: "min" or "max". Needed only if it cannot be inferred from the metric's name.
        tags: Tags for the run, which are also sent to the trackers.
        companion: Run the named trackers in a separate process, which outlives a crash. It also
            keeps `report.html` up to date in the run's folder. Tracker objects stay in this
            process. So do W&B and SwanLab, in a sweep or if the program has already set them up.
        notify: `desktop` or apprise URLs, to be notified when the run ends, dies or stalls.
        entity: The W&B user or team, and the SwanLab workspace, that owns the project.
        job_type: The kind of run within its group, such as "train" or "eval".
        notes: A description of the run.
    """

    def __init__(
        self,
        report_to: ReportTo = None,
        *,
        project_name: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        config: Any = None,
        name: str | None = None,
        wrapped_callback: TrainingCallback | None = None,
        finish_timeout: float = 30.0,
        system_interval: float | None = 15.0,
        group: str | Group | None = None,
        distributed: bool = True,
        monitor: str | None = None,
        mode: Mode | None = None,
        tags: str | Iterable[str] | None = None,
        companion: bool = False,
        notify: str | Iterable[str] | None = None,
        entity: str | None = None,
        job_type: str | None = None,
        notes: str | None = None,
    ) -> None:
        if not finish_timeout > 0:
            raise ValueError(f"finish_timeout must be greater than 0, not {finish_timeout}")
        if system_interval is not None and not system_interval >= 1:
            raise ValueError(f"system_interval must be None or at least 1, not {system_interval}")
        _check_group(group)
        group_name = group if isinstance(group, str) else None
        labels = {
            "group": _parse_label("group", group_name, _MAX_LABEL_LENGTH),
            "job_type": _parse_label("job_type", job_type, _MAX_JOB_TYPE_LENGTH),
            "entity": _parse_label("entity", entity, _MAX_LABEL_LENGTH),
            "note": _parse_label("notes", notes, MAX_TEXT_LENGTH),
        }
        _check_wrapped_callback(wrapped_callback)
        _check_mode(mode)
        as_mapping(config)  # Reject a wrong type now, not at the first report.
        self.wrapped_callback = wrapped_callback
        requested = parse_report_to(report_to)
        tracker_names = [tracker for tracker in requested if isinstance(tracker, str)]
        settings = ReporterSettings(
            trackers=resolve_trackers(requested),
            project=project_name,
            log_dir=Path(log_dir or "."),
            config=config,
            name=name,
            finish_timeout=finish_timeout,
            system_interval=system_interval,
            group=None if isinstance(group, str) else group,
            distributed=distributed,
            objective=MonitoredMetric.from_arguments(monitor, mode),
            tags=parse_tags(tags),
            labels={name: text for name, text in labels.items() if text},
            companion_trackers=tracker_names if companion else [],
            notify=parse_targets(notify),
            wants_page=companion,
        )
        overrides_reporting = any(
            getattr(type(self), method) is not getattr(Reporter, method)
            for method in _REPORTING_METHODS
        )
        # Internal to this package: it may change in any release.
        self.chain_link = ChainLink(self, settings, is_pass_through=not overrides_reporting)

    @property
    def path(self) -> Path | None:
        """The run's folder, or None before the run has started."""
        run = self.chain_link.run
        return None if run is None else run.info.path

    def start(self, *, resume: str | None = None, step: int | None = None) -> Self:
        """Open the run or, after `finish`, a new one.

        Every rank of a job must call this, even if the trainer reports only on rank 0, as mlx-vlm's
        does. It waits up to 15 seconds for the trackers that run in this process to start.

        Args:
            resume: The id of a run in `log_dir` to continue. It keeps its config, updated with
                this reporter's.
            step: The number of steps already done. A report without a step follows it. With
                `resume`, reports after it are rolled back; by default all are kept. Continue
                with global steps, because a count that resumes in mid-epoch looks like going back.

        Raises:
            OSError: The run's folder cannot be written.
            ValueError: That run cannot be opened, or the reporter is already on another.
        """
        if resume is not None and not isinstance(resume, str):
            raise UsageError(
                f"resume must be the id of a run, not {resume!r}. To continue the latest run "
                "from its checkpoint, use Protector(resume=True)"
            )
        self.chain_link.start(resume, None if step is None else to_step(step))
        return self

    def log(self, values: Mapping[Any, Any], step: Any = None) -> None:
        """Report numbers, arrays, text and media, nested to any depth.

        This waits for lazy arrays, and cannot be called inside `mx.compile`. It may be called from
        several threads, and from a forked child. A value that cannot be logged is skipped with a
        warning.

        An array with a nested key is logged as a histogram and an L2 norm if the key ends in
        `weight`, `bias`, `lora_a`, `lora_b`, `scales`, `biases`, `Wx` or `Wh`, or is below `grad`,
        `grads`, `gradient`, `gradients`, `params` or `parameters`. A histogram's NaN and infinite
        values are counted in `key/non_finite`.

        An object of a tracker's SDK, such as `wandb.Image`, reaches that tracker unchanged. The
        journal, and so `sync`, the companion and other trackers, get a copy without masks or boxes.
        Only W&B's images, tables and histograms and SwanLab's images, texts and histograms can be
        copied. For any other type, the copy is the type's name.

        Args:
            values: The values by name.
            step: The number of training iterations behind the weights that were measured. By
                default, `values["iteration"]`, or else one more than the highest step so far.
                Steps that restart in each epoch are continued, so that no epoch overwrites another.
        """
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(
                f"log() expects a mapping of names to values, not {type(values).__name__}"
            )
        run = self.chain_link.run
        if run is not None:
            if run.is_shared and forwarding.is_repeating:
                values, step = drop_repeated_values(run, values, step)
            if run.try_write_fast(values, step):
                return
        values, step = _split_step(values, step)
        run = run or self.chain_link.ensure_started()
        run.write(values, step)

    def log_visuals(self, name: str, data: Any, step: Any, fps: float = 4) -> None:
        """Report an image, a batch of them as a grid, or a 5-D array as videos.

        Float pixels may range from 0 to 1, from -1 to 1 or from 0 to 255. The first range that
        holds all the values is used.
        """
        self.log(convert_visuals(name, data, fps), step)

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Log a trainer's report, then pass it to the wrapped callback."""
        run = self.chain_link.run
        if run is None or (run.is_shared and forwarding.run is run):
            self._log_and_forward(train_info, "on_train_loss_report")
            return
        # The common case is `_log_and_forward` inlined, which saves a call at every step.
        self.log(train_info)
        if self.wrapped_callback is not None:
            forward_report(self.wrapped_callback, "on_train_loss_report", train_info, run)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Log a trainer's validation, then pass it to the wrapped callback."""
        self._log_and_forward(val_info, "on_val_loss_report")

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Refuse to be a callback of a Transformers-style trainer, which would never report."""
        raise UsageError("this trainer needs callbacks=[mlx_report.TransformersCallback(reporter)]")

    def flush(self) -> None:
        """Wait until the trackers have every report so far. The reporter stays usable."""
        self.chain_link.flush()

    def finish(self, status: Status = "finished", reason: str | None = None) -> None:
        """End the run. If the program does not call this, it is called at exit.

        Reports made afterwards, such as test scores, belong to the same run, and another `finish`
        sends them to the trackers. Without such reports, only the first call counts.
        """
        if status not in STATUSES[1:]:
            raise ValueError(f"status must be one of {', '.join(STATUSES[1:])}; not {status!r}")
        self.chain_link.finish(status, None if reason is None else str(reason))

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.finish(*get_exit_status(error))
        return isinstance(error, StopTraining) and error.status == "stopped"

    def _log_and_forward(self, info: dict[str, Any], hook: str) -> None:
        """Log a trainer's report, then pass it to the same hook of the wrapped callback."""
        run = self.chain_link.run or self.chain_link.ensure_started()
        if run.is_shared and forwarding.run is run:
            with repeating_report():  # An outer reporter has already logged it.
                self.log(info)
        else:
            self.log(info)
        if self.wrapped_callback is not None:
            forward_report(self.wrapped_callback, hook, info, run)


def _check_group(group: Any) -> None:
    is_distributed_group = hasattr(group, "rank") and hasattr(group, "size")
    if not (group is None or isinstance(group, str) or is_distributed_group):
        raise UsageError(f"group must be a name or an mx.distributed group, not {group!r}")


def _parse_label(argument: str, text: Any, max_length: int) -> str | None:
    """Return an argument's text in a form that can be stored, or raise UsageError."""
    if text is None:
        return None
    if not isinstance(text, str):
        raise UsageError(f"{argument} must be a string, not {text!r}")
    if len(text) > max_length:
        raise UsageError(f"{argument} may have at most {max_length:,} characters")
    return escape_surrogates(text)


def _check_wrapped_callback(callback: Any) -> None:
    if callback is None:
        return
    if isinstance(callback, type) or not any(hasattr(callback, name) for name in _CALLBACK_METHODS):
        raise UsageError(
            f"wrapped_callback must be one TrainingCallback object, not {callback!r}. To use "
            "several, let each wrap the next"
        )


def _check_mode(mode: Any) -> None:
    if mode in ("online", "offline", "disabled"):
        raise UsageError(
            'mode must be "min" or "max": it applies to the monitored metric. To make a '
            f"tracker {mode}, set WANDB_MODE={mode} or SWANLAB_MODE={mode}"
        )


def _split_step(values: Mapping[Any, Any], step: Any) -> tuple[Mapping[Any, Any], int | None]:
    """Return a report's metrics and its step.

    The key `iteration` is the step, and is removed from the metrics. It stays a metric only if it
    differs from an explicit `step`.
    """
    if step is not None:
        step = to_step(step)
    if "iteration" not in values:
        return values, step
    iteration = values["iteration"]
    metrics = {key: value for key, value in values.items() if key != "iteration"}
    if step is None:
        return metrics, None if iteration is None else to_step(iteration)
    with contextlib.suppress(TypeError, ValueError):
        if to_number(iteration) == step:
            return metrics, step
    return values, step
