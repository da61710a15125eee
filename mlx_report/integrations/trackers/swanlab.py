"""Send runs to SwanLab.

SwanLab keeps only the first value of a key at a step. So a step's values are buffered until the
step changes. The latest goes to the key's own series, and any other to `key (repeat N)`. Past
`MAX_REPEATS` they share one series, whose step is the milliseconds since the run began.

SwanLab uploads an infinity as NaN.
"""

import dataclasses
import io
import os
import re
import shlex
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from mlx_report.integrations.trackers.destinations import (
    RunDestination,
    check_server,
    choose_destination,
)
from mlx_report.integrations.trackers.protocol import RecordsLost
from mlx_report.integrations.trackers.sdk_helpers import (
    DeliverBeforeClosing,
    SeriesNames,
    TemporaryFiles,
    UsersConfigs,
    add_hash_if_changed,
    build_media_row,
)
from mlx_report.runs.layout import read_header
from mlx_report.runs.media import Audio, Media
from mlx_report.runs.records import Record, RunInfo, SummaryValues
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_METRIC_KINDS = ("scalar", "media", "histogram")
MAX_REPEATS = 20
_MAX_BUFFERED_ROWS = 1000
_STATES = {
    "running": "success",
    "finished": "success",
    "stopped": "success",
    "interrupted": "aborted",
}
_CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "text": lambda sdk, text: sdk.Text(text.text),
    "histogram": lambda sdk, bins: sdk.Histogram(np_histogram=(bins.counts, bins.edges)),
    "image": lambda sdk, image: sdk.Image(image.open(), caption=image.caption),
    "video": lambda sdk, gif: sdk.Video(io.BytesIO(gif.data), caption=gif.caption),
    "table": lambda sdk, table: sdk.echarts.Table().add(table.columns, table.plain_rows()),
}

_our_runs: weakref.WeakSet[Any] = weakref.WeakSet()
_users_configs = UsersConfigs()


class DeliveryMonitor:
    """Detects values that a SwanLab run loses.

    SwanLab converts, stores and uploads on its own threads, and only prints what goes wrong there.
    It has no public way to ask, so this wraps the methods of the run's core.

    Args:
        series: The names of our series. Values that the user logs to others are not counted.
    """

    def __init__(self, run: Any, series: Container[str]) -> None:
        self.values_logged = 0
        self._values_converted = 0
        self._series = series
        self._problem: str | None = None
        core = run._core
        for method in ("upsert_scalars", "upsert_media", "upsert_histograms"):
            self._wrap_method(core, method, self._count_converted)
        self._wrap_method(core, "_store_records")
        self._wrap_method(core, "deliver_run_finish", self._check_response)
        self._wrap_method(core, "confirm_run_finish", self._check_response)
        self._wrap_method(getattr(core, "_transport", None), "_dispatcher", self._check_upload)

    def check(self, *, finished: bool) -> None:
        """Raise RecordsLost if a value was lost. Until the run has finished, some may be queued."""
        if self._problem is not None:
            raise RecordsLost(self._problem)
        missing = self.values_logged - self._values_converted
        if finished and missing > 0:
            raise RecordsLost(f"it dropped {missing:,} of {self.values_logged:,} values")

    def _wrap_method(
        self, owner: Any, name: str, inspect: Callable[..., None] | None = None
    ) -> None:
        """Wrap a method, to record its OSErrors and pass its result and arguments to `inspect`."""
        method = getattr(owner, name, None)
        if method is None:  # An offline run has no transport.
            return

        def wrapper(*arguments: Any) -> Any:
            try:
                result = method(*arguments)
            except OSError as error:
                self._record_problem(describe_error(error))
                raise
            if inspect is not None:
                inspect(result, *arguments)
            return result

        setattr(owner, name, wrapper)

    def _count_converted(self, _result: None, values: list[Any]) -> None:
        """Count our values among those that SwanLab has converted."""
        self._values_converted += sum(value.key in self._series for value in values)

    def _check_response(self, response: Any, *_request: Any) -> None:
        """Record the message of a response that reports a failure."""
        if not response.success:
            self._record_problem(response.message)

    def _check_upload(self, result: Any, _records: list[Any]) -> None:
        """Record a failed upload whose values SwanLab will not retry."""
        to_retry = {id(record) for record in result.remaining_records}
        for failure in result.failures:
            dropped = (record for record in failure.records if id(record) not in to_retry)
            if any(record.WhichOneof("record_type") in _METRIC_KINDS for record in dropped):
                self._record_problem(failure.message)

    def _record_problem(self, problem: str) -> None:
        """Remember a problem, if it is the first."""
        self._problem = self._problem or problem


class SwanLabTracker:
    """Logs to the user's open SwanLab run, or else opens a run, offline if it cannot be online."""

    system_samples = True

    @staticmethod
    def is_set_offline() -> bool:
        """Return whether the user has chosen a SwanLab mode that does not upload."""
        return bool(_read_current_settings().mode != "online")

    @staticmethod
    def needs_this_process() -> bool:
        """Return whether the program has opened a run, logged in or merged its own settings."""
        swanlab: Any = sys.modules.get("swanlab")
        if not hasattr(swanlab, "has_run"):
            return False
        from swanlab.sdk.internal.settings.global_settings import get_global_settings

        return bool(swanlab.has_run()) or get_global_settings() is not None

    @staticmethod
    def config_overrides() -> dict[str, Any]:
        """Return the config of the user's open run, if there is one."""
        swanlab: Any = sys.modules.get("swanlab")
        if not hasattr(swanlab, "has_run") or not swanlab.has_run():
            return {}
        run = swanlab.get_run()
        return {} if run in _our_runs else _users_configs.read(run)

    def configure(self, info: RunInfo) -> None:
        """Read SwanLab's settings, from the user's open run if there is one."""
        import swanlab

        self._swanlab: Any = swanlab
        self._info = info
        self._is_users_run = swanlab.has_run() and swanlab.get_run() not in _our_runs
        if self._is_users_run:
            self._settings = self._swanlab.get_run()._ctx.config.settings
        else:
            self._settings = _read_current_settings()
        self.is_disabled = self._settings.mode == "disabled"

    def choose_store(self, earlier: str | None) -> str:
        """Choose the server, workspace, project and run id, and return them encoded.

        Raises:
            UsageError: The run went to another server than the one that is configured now.
        """
        settings = self._settings
        is_host_set = self._is_users_run or "api_host" in settings.model_fields_set
        configured = RunDestination(
            server=settings.api_host if is_host_set else None,
            workspace=settings.project.workspace,
            project=settings.project.name,
            run_id=settings.run.id,
        )
        if self._is_users_run:
            self._destination = configured
            return configured.encode()
        if configured.workspace is None:  # The entity may be meant for W&B, so it comes second.
            configured = dataclasses.replace(configured, workspace=self._info.entity)
        project = _sanitize_project(self._info.project or Path.cwd().name)
        default = RunDestination(server=settings.api_host, project=project)
        self._destination = choose_destination(self._info, configured, default, earlier)
        if settings.mode == "online":
            check_server(self._destination, settings.api_host, "SWANLAB_API_HOST")
        return self._destination.encode()

    def start(self, info: RunInfo) -> None:
        from pyroaring import BitMap64

        swanlab = self._swanlab
        self._files = TemporaryFiles()
        if self._is_users_run:
            self._run = swanlab.get_run()
            self._run.config.update(_users_configs.select_additions(self._run, info.config))
        else:
            self._run = self._open_run(info)
            _our_runs.add(self._run)
        self.is_offline = self._run.mode != "online"
        self._close_hook = DeliverBeforeClosing(self._run, "finish")
        self._names = SeriesNames(_sanitize_key)
        self._used_steps: dict[str, Any] = defaultdict(BitMap64)  # the steps that each series has
        self._step = 0
        self._buffer: list[tuple[float, dict[str, Any]]] = []  # rows, with their times
        self._started = read_header(info.path).started
        self._last_overflow_step = -1
        self._monitor = DeliveryMonitor(self._run, self._used_steps)

    def refill(self) -> None:
        """Stop a resumed run from dropping the steps below the highest that the server has."""
        if not (self._is_users_run or self.is_offline):
            self._run._core._metrics.allow_replay()

    def _open_run(self, info: RunInfo) -> Any:
        """Open the run in the configured mode, and fall back to offline with a warning."""
        settings = self._settings
        if settings.mode != "online":
            return self._init_run(info, settings)
        try:
            run = self._init_run(info, settings, resume="allow")
            if run.mode != "offline":
                return run
            cause = "cannot be reached"
        except (RuntimeError, self._swanlab.exceptions.AuthenticationError) as error:
            refused = f"could not be used online ({Masker().mask_text(describe_error(error))})"
            cause = refused if settings.api_key else "is not logged in"
            run = self._init_run(info, settings, mode="offline")
        upload = f"swanlab login && swanlab sync {shlex.quote(str(run.dir))}"
        warn(f"swanlab {cause}, so it logs offline. To upload: {upload}")
        return run

    def _init_run(self, info: RunInfo, user_settings: Any, **options: Any) -> Any:
        """Call `swanlab.init` with our defaults, the run's labels and `options`."""
        settings: dict[str, Any] = {"interactive": False}
        if "SWANLAB_TERMINAL_PROXY_TYPE" not in os.environ:
            settings["terminal"] = {"proxy_type": "none"}  # Printed text can hold secrets.
        if not info.collect_metadata:
            settings["probe"] = {"runtime": False, "git": False}
        # A run that the user had opened already has a name.
        continues_users_run = self._destination.run_id not in (info.id, user_settings.run.id)
        keep_existing_name = info.name == info.log_dir.name and (
            user_settings.experiment.name or continues_users_run
        )
        has_folder = "SWANLAB_LOG_DIR" in os.environ or "SWANLAB_LOGDIR" in os.environ
        # Left to choose a colour, SwanLab would draw from the training's `random`.
        default_color = f"#{zlib.crc32(info.id.encode()) & 0xBFBFBF:06x}"
        return self._swanlab.init(
            workspace=self._destination.workspace,
            project=self._destination.project,
            name=None if keep_existing_name else info.name[:512],
            color=user_settings.experiment.color or default_color,
            id=self._destination.run_id,
            log_dir=None if has_folder else str(info.log_dir / "swanlog"),
            config=info.config,
            tags=[*user_settings.experiment.tags, *info.tags] or None,
            description=None if info.note is None else info.note[:1024],
            group=info.group,
            job_type=info.job_type,
            reinit=True,  # There is one run in a process, so an earlier reporter's has to end.
            # A `Settings` object would put the variables back above the program's own settings.
            settings=settings,
            **options,
        )

    def write(self, record: Record) -> None:
        if record.axis == "seconds" and self._close_hook.closed:
            return
        if record.step != self._step or len(self._buffer) >= _MAX_BUFFERED_ROWS:
            self._log_buffered_rows()
        row: dict[str, Any] = {self._names.get(key): value for key, value in record.values.items()}
        row |= build_media_row(record, self._names, self._convert_media)
        self._step = record.step
        self._buffer.append((record.time, row))

    def _convert_media(self, media: Media) -> Any:
        if not isinstance(media, Audio):
            return _CONVERTERS[media.kind](self._swanlab, media)
        try:
            return self._swanlab.Audio(self._files.write(media), caption=media.caption)
        except ImportError:  # The numbers in the same record must still arrive.
            return self._swanlab.Text("SwanLab needs a package for audio: pip install soundfile")
        finally:
            self._files.clear()

    def flush(self) -> None:
        self._log_buffered_rows()
        self._monitor.check(finished=False)

    def write_summary(self, summary: SummaryValues) -> None:
        """Add the results to the config, whose keys are columns of SwanLab's run table.

        SwanLab has no summary to write to, and a logged value could not be corrected by a resume.
        """
        self.update_config({f"summary/{key}": value for key, value in summary.items()})

    def update_config(self, settings: dict[str, Any]) -> None:
        """Add settings to the run's config, unless the user has closed the run."""
        if self._close_hook.closed or not self._run.alive:
            return
        if self._is_users_run:
            settings = _users_configs.select_additions(self._run, settings)
        self._run.config.update(settings)

    def _log_buffered_rows(self) -> None:
        """Log the current step's rows, with each repeated key in a series of its own."""
        buffered = self._buffer
        self._buffer = []
        row = {}
        overflows = []
        for time, values in reversed(buffered):  # The latest value gets the key's own series.
            overflow = {}
            for name, value in values.items():
                series = self._claim_series(name)
                if series is None:
                    overflow[f"{name} (more repeats, by ms)"] = value
                else:
                    row[series] = value
            if overflow:
                overflows.append((time, overflow))
        if row:
            self._log(row, self._step)
        for time, overflow in reversed(overflows):
            # A counter would start again after a resume, and SwanLab would drop those steps.
            milliseconds = int((time - self._started) * 1000)
            self._last_overflow_step = max(self._last_overflow_step + 1, milliseconds)
            for series in overflow:
                self._used_steps[series].add(self._last_overflow_step)
            self._log(overflow, self._last_overflow_step)

    def _log(self, row: dict[str, Any], step: int) -> None:
        self._monitor.values_logged += len(row)
        self._run.log(row, step=step)

    def _claim_series(self, name: str) -> str | None:
        """Reserve a series for `name` that has no value at this step, or return None if all do."""
        for repeat in range(MAX_REPEATS):
            series = f"{name} (repeat {repeat})" if repeat else name
            if self._step not in self._used_steps[series]:
                self._used_steps[series].add(self._step)
                return series
        return None

    def finish(self, status: Status) -> None:
        self._close_hook.remove()
        if not self._is_users_run and self._run.alive:
            state = _STATES.get(status, "crashed")
            self._run.finish(state=state, error=None if state == "success" else status)
        if not self.is_disabled:
            self._monitor.check(finished=not self._run.alive)


def _read_current_settings() -> Any:
    """Return what `swanlab.init` would use. `Settings()` lacks those that the program has set."""
    from swanlab.sdk.internal.settings import create_settings

    return create_settings()


def _sanitize_project(name: str) -> str:
    """Return a project name that SwanLab accepts. One that is not ASCII also gets a hash."""
    sanitized = re.sub(r"[^0-9A-Za-z_+.-]+", "-", name).strip("-")[:90] or "project"
    return sanitized if name.isascii() else add_hash_if_changed(sanitized, name)


def _sanitize_key(key: str) -> str:
    """Return a key that SwanLab accepts: short, with no control character or reserved prefix."""
    name = re.sub(r"[\x00-\x1f\x7f]|^__swanlab__", "_", key[:450])
    return name.strip(" ./") or "_"
