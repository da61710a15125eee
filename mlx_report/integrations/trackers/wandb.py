"""Send runs to Weights & Biases. `WandBCallback`, in `callbacks/wandb.py`, uses this tracker.

W&B drops a row whose `step=` is not the highest so far. So rows carry `iteration` as a value, and
each key is charted against it.
"""

import dataclasses
import html
import io
import os
import re
import shlex
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlx_report.integrations.trackers.destinations import (
    RunDestination,
    check_server,
    choose_destination,
)
from mlx_report.integrations.trackers.sdk_helpers import (
    DeliverBeforeClosing,
    SeriesNames,
    TemporaryFiles,
    UsersConfigs,
    build_media_row,
)
from mlx_report.integrations.trackers.wandb_artifacts import ModelUploader
from mlx_report.runs.media import Audio, Image, Media
from mlx_report.runs.records import Record, RunInfo, SummaryValues
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.system.sampler import SAMPLED_KEYS
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_CHUNK_HEADER = struct.Struct("<IHB")  # a chunk's checksum, length and kind
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_FINAL_CHUNK_KINDS = (1, 4)  # "full" and "last", the kinds of chunk that complete a record
_AXES = {"iteration": "iteration", "seconds": "machine/seconds"}
# W&B hides the keys under `system/`, which it reserves for its own metrics.
_SAMPLE_NAMES = {key.replace("system/", "machine/") for key in SAMPLED_KEYS}
_RESERVED_KEYS = {"", "_step", "_runtime", "_timestamp", "_wandb", *_AXES.values(), *_SAMPLE_NAMES}
_EXIT_CODES = {"running": 0, "finished": 0, "stopped": 0, "interrupted": 255}
_CONNECT_TIMEOUT = 10.0
_ONLINE_MODES = ("online", "shared", "run")
_PREFORMATTED = '<pre style="white-space: pre-wrap">{}</pre>'  # A bare string gets no panel.
_CONVERTERS: dict[str, Callable[[Any, Any], Any]] = {
    "text": lambda sdk, text: sdk.Html(_PREFORMATTED.format(html.escape(text.text))),
    "histogram": lambda sdk, bins: sdk.Histogram(np_histogram=(bins.counts, bins.edges)),
    "image": lambda sdk, image: sdk.Image(image.open(), caption=image.caption),
    "video": lambda sdk, gif: sdk.Video(io.BytesIO(gif.data), caption=gif.caption, format="gif"),
    "table": lambda sdk, table: _convert_table(sdk, table),
}


def check_finished_run(settings: Any, rows_logged: int) -> None:
    """Raise OSError if the local files of a finished W&B run show that rows were lost.

    W&B's `log` and `finish` succeed even if the disk is full, or the server has rejected the rows.

    Args:
        settings: The run's W&B settings, which name its files.
    """
    internal_log = Path(settings.log_internal)
    if internal_log.exists():
        with internal_log.open("rb") as lines:
            if any(b'"filestream: fatal error' in line for line in lines):
                raise OSError(f"the upload was not accepted; see {internal_log}")
    if settings.x_skip_transaction_log:
        return

    from wandb.proto.wandb_internal_pb2 import Record

    rows_stored = 0
    has_exit = False
    for payload in _read_log_records(Path(settings.sync_file)):
        kind = Record.FromString(payload).WhichOneof("record_type")
        rows_stored += kind == "history"
        has_exit |= kind == "exit"
    if rows_stored < rows_logged or not has_exit:
        raise OSError(f"{settings.sync_file} was not written completely")


def _read_log_records(path: Path) -> Iterator[bytes]:
    """Yield the records of a LevelDB log, up to the first damaged one."""
    payload = b""
    with path.open("rb") as file:
        position = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while position + _CHUNK_HEADER.size <= len(block):
                checksum, length, kind = _CHUNK_HEADER.unpack_from(block, position)
                start = position + _CHUNK_HEADER.size
                position = start + length
                chunk = block[start:position]
                if zlib.crc32(bytes([kind]) + chunk) != checksum:
                    return
                payload += chunk
                if kind in _FINAL_CHUNK_KINDS:
                    yield payload
                    payload = b""
            position = 0


def _convert_table(sdk: Any, table: Any) -> Any:
    """Convert a table. Its images stay images, and other media become their files' names."""
    rows = table.plain_rows()
    for row, cells in zip(rows, table.rows, strict=True):
        for column, cell in enumerate(cells):
            if isinstance(cell, Image):
                row[column] = _CONVERTERS["image"](sdk, cell)
    return sdk.Table(table.columns, rows, allow_mixed_types=True)


_our_runs: weakref.WeakSet[Any] = weakref.WeakSet()
_users_configs = UsersConfigs()


def read_sweep_trial() -> dict[str, Any]:
    """Return the settings that a sweep agent has chosen for this run, or {} outside a sweep.

    Both `wandb agent` and `wandb.agent(function=...)` write them to a file.
    """
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not path:
        return {}
    from wandb.sdk.lib.config_util import dict_from_config_file

    return dict_from_config_file(path) or {}


class WandBTracker:
    """Logs to the user's open W&B run, or else opens a run, offline if it cannot be online."""

    system_samples = True

    def __init__(self) -> None:
        self._uploader: ModelUploader | None = None
        if not _is_set_up():  # Afterwards W&B ignores its variables, and warns of a change.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    @staticmethod
    def is_set_offline() -> bool:
        """Return whether the user has chosen a W&B mode that does not upload."""
        import wandb

        return wandb.setup().settings.mode not in _ONLINE_MODES

    @staticmethod
    def needs_this_process() -> bool:
        """Return whether the program has set W&B up, or a sweep's agent watches this process.

        A run, a login or settings from `wandb.setup` would not reach another process.
        """
        return _is_set_up() or "WANDB_SWEEP_ID" in os.environ

    @staticmethod
    def config_overrides() -> dict[str, Any]:
        """Return the config of the user's open run, or else the settings of a sweep's trial."""
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is None or run in _our_runs:
            return read_sweep_trial()
        return _users_configs.read(run)

    @property
    def upload_seconds(self) -> float:
        """The extra time that the upload of weights may take."""
        return 0.0 if self._uploader is None else self._uploader.upload_seconds

    def configure(self, info: RunInfo) -> None:
        """Read W&B's settings, from the user's open run if there is one."""
        import wandb

        self._wandb: Any = wandb
        self._info = info
        self._is_users_run = wandb.run is not None and wandb.run not in _our_runs
        self._settings = self._wandb.run.settings if self._is_users_run else wandb.setup().settings
        self.is_disabled = self._settings.mode == "disabled"

    def choose_store(self, earlier: str | None) -> str:
        """Choose the server, entity, project and run id, and return them encoded.

        Raises:
            UsageError: The run went to another server than the one that is configured now.
        """
        settings = self._settings
        if self._is_users_run:
            run = self._wandb.run
            self._destination = RunDestination(
                server=settings.base_url, workspace=run.entity, project=run.project, run_id=run.id
            )
            return self._destination.encode()
        configured = RunDestination(
            server=settings.base_url if "base_url" in settings.model_fields_set else None,
            workspace=self._info.entity or settings.entity,
            project=settings.project,
            run_id=os.environ.get("WANDB_RUN_ID") or None,
        )
        project = re.sub(r"[/\\#?%:]", "-", self._info.project or "")[:128]
        default = RunDestination(server=settings.base_url, project=project or None)
        self._destination = choose_destination(self._info, configured, default, earlier)
        if settings.sweep_id:  # W&B keeps a trial in its sweep's project, whatever it is given.
            self._destination = dataclasses.replace(
                self._destination,
                workspace=settings.entity or self._destination.workspace,
                project=settings.project or self._destination.project,
            )
        if settings.mode in _ONLINE_MODES:
            check_server(self._destination, settings.base_url, "WANDB_BASE_URL")
        return self._destination.encode()

    def start(self, info: RunInfo) -> None:
        self._files = TemporaryFiles()
        self._rows_logged = 0
        if self._is_users_run:
            self._run = self._wandb.run
            self._add_to_config(info.config)
            if info.note and not self._run.notes:
                self._run.notes = info.note
        else:
            self._run = self._open_run(info)
            _our_runs.add(self._run)
        # The end of a `with` block calls the private method, and bypasses the public one.
        method = "_finish" if hasattr(self._run, "_finish") else "finish"
        self._close_hook = DeliverBeforeClosing(self._run, method)
        self._run_settings = self._run.settings
        self.is_offline = self._run.offline
        self.last_record = None
        if not (self._is_users_run or self.is_offline) and self._run.resumed:
            summary = self._run.summary
            self.last_record = (summary.get("_timestamp"), summary.get(_AXES["iteration"]))
        self._user_step_hook = _UserStepHook(self._wandb, self._run)
        self._names = {axis: self._make_series_names(key) for axis, key in _AXES.items()}
        if not self.is_disabled:
            self._uploader = ModelUploader(self._wandb, self._run, info)

    def update_config(self, settings: dict[str, Any]) -> None:
        """Add settings to the run's config, unless the user has closed the run."""
        if not self._close_hook.closed:
            self._add_to_config(settings)

    def _add_to_config(self, settings: dict[str, Any]) -> None:
        if self._is_users_run:
            settings = _users_configs.select_additions(self._run, settings)
        self._run.config.update(settings, allow_val_change=True)

    def refill(self) -> None:
        """Accept records that are older than the last one on the server."""
        self.last_record = None

    def _make_series_names(self, axis: str) -> SeriesNames:
        """Return a namer that tells W&B to chart each new series against `axis`."""
        sanitize = _sanitize_key if axis == _AXES["iteration"] else str
        return SeriesNames(sanitize, lambda name: self._run.define_metric(name, step_metric=axis))

    def _open_run(self, info: RunInfo) -> Any:
        """Open the run in the configured mode, and fall back to offline with a warning."""
        settings = self._settings
        run_id = self._destination.run_id or info.id
        # Without `resume`, each offline folder of a run would be uploaded from step 0.
        options = {"resume": settings.resume or "allow"}
        if self.is_set_offline():
            return self._init_run(info, id=run_id, **options)
        try:
            if settings.api_key or self._wandb.login(prompt=False, verify=False):
                return self._init_run(info, id=run_id, **options)
            cause = "is not logged in"
        except self._wandb.Error as error:
            cause = f"could not be used online ({Masker().mask_text(describe_error(error))})"
            run_id += "-offline"  # The failed attempt keeps its hold on the id.
        run = self._init_run(info, id=run_id, mode="offline", **options)
        upload = f"wandb login && wandb sync {shlex.quote(str(Path(run.dir).parent))}"
        warn(f"wandb {cause}, so it logs offline. To upload: {upload}")
        return run

    def _init_run(self, info: RunInfo, **options: Any) -> Any:
        """Call `wandb.init` with our defaults, the run's labels and `options`."""
        # W&B's own environment variables override these.
        defaults = {
            "console": "off",  # Printed text can hold secrets, and a live bar is noise.
            "quiet": True,  # Its closing summary would push ours off the screen.
            "init_timeout": _CONNECT_TIMEOUT,
            # Shorter than ours, since a run that is left uploading blocks Python's exit.
            "finish_timeout": info.finish_timeout * 0.8,
        }
        settings = {
            name: value
            for name, value in defaults.items()
            if f"WANDB_{name.upper()}" not in os.environ
        }
        if info.trainer is not None:
            settings.update(x_stats_pid=info.trainer, program=sys.argv[0])
        if not info.collect_metadata:
            settings.update(x_disable_meta=True, disable_git=True)
        # A run that the user had opened, or a sweep's, already has a name.
        has_name = "WANDB_NAME" in os.environ or self._continues_users_run(info)
        keep_existing_name = info.name == info.log_dir.name and has_name
        return self._wandb.init(
            entity=self._destination.workspace,
            project=self._destination.project,
            name=None if keep_existing_name else info.name,
            dir=os.environ.get("WANDB_DIR") or info.log_dir,
            config=info.config,
            tags=[*(self._wandb.setup().settings.run_tags or ()), *info.tags] or None,
            notes=info.note,
            group=info.group,
            job_type=info.job_type,
            # Beside another reporter's run, ours must not take over `wandb.run`.
            reinit="create_new" if self._wandb.run is not None else "default",
            settings=self._wandb.Settings(finish_timeout_raises=True, **settings),
            **options,
        )

    def _continues_users_run(self, info: RunInfo) -> bool:
        """Return whether the run's id is that of a run which the user, or a sweep, had opened."""
        return self._destination.run_id not in (info.id, os.environ.get("WANDB_RUN_ID"))

    def write(self, record: Record) -> None:
        # Each row advances W&B's own step, which a run of the user's may rely on.
        if record.axis == "seconds" and (self._is_users_run or self._close_hook.closed):
            return
        names = self._names[record.axis]
        row: dict[str, Any] = {}
        for key, value in record.values.items():
            name = _rename_system_key(key) if record.axis == "seconds" else key
            row[names.get(name)] = value
        row |= build_media_row(record, names, self._convert_media)
        row[_AXES[record.axis]] = record.step
        row["_timestamp"] = record.time
        self._run.log(row)
        self._rows_logged += 1
        self._files.clear()

    def _convert_media(self, media: Media) -> Any:
        if isinstance(media, Audio):
            return self._wandb.Audio(self._files.write(media), media.sample_rate, media.caption)
        return _CONVERTERS[media.kind](self._wandb, media)

    def flush(self) -> None:
        """Log any new best weights. W&B's service process has each row once `log` returns."""
        if self._uploader is not None and not self._close_hook.closed:
            self._uploader.log_checkpoint()

    def write_summary(self, summary: SummaryValues) -> None:
        """Add the results to the run's summary, and upload its weights if the user wants that."""
        if self._close_hook.closed:
            return
        self._run.summary.update(summary)
        if self._uploader is not None:
            self._uploader.log_at_end()

    def finish(self, status: Status) -> None:
        self._close_hook.remove()
        self._user_step_hook.remove()
        if not self._close_hook.closed:
            if self._is_users_run:
                return
            self._run.finish(exit_code=_EXIT_CODES.get(status, 1))
        if not self.is_disabled:
            check_finished_run(self._run_settings, self._rows_logged)


class _UserStepHook:
    """Patches `log`, so that rows that the user logs with `step=` are charted on our axis.

    W&B would drop those rows, since our own rows advance its step past the user's.
    """

    def __init__(self, sdk: Any, run: Any) -> None:
        self._run = run
        self._original_log = run.log
        self._charted_keys: set[str] = set()
        self._owners = [run, sdk] if sdk.run is run else [run]
        for owner in self._owners:
            owner.log = self._log

    def remove(self) -> None:
        """Restore the original `log`, unless other code has patched it since."""
        for owner in self._owners:
            if owner.log == self._log:
                owner.log = self._original_log

    def _log(
        self,
        data: Any,
        step: int | None = None,
        commit: bool | None = None,  # noqa: FBT001 (the signature of `wandb.log`)
    ) -> None:
        if step is None or not isinstance(data, dict):
            self._original_log(data, step, commit)
            return
        axis = _AXES["iteration"]
        for key in data.keys() - self._charted_keys - {axis}:
            self._charted_keys.add(key)
            if isinstance(key, str) and "*" not in key:
                self._run.define_metric(key, step_metric=axis)
        self._original_log({axis: step} | data)


def _is_set_up() -> bool:
    """Return whether W&B has read its settings in this process, without importing it."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return setup is not None and setup.settings_if_loaded is not None


def _rename_system_key(key: str) -> str:
    """Move a key from `system/`, where W&B would hide it, to `machine/`."""
    return re.sub("^system/", "machine/", key)


def _sanitize_key(key: str) -> str:
    """Return a key that is safe for W&B.

    W&B makes file paths from media keys, treats `*` as a pattern, and reserves some keys.
    """
    if key in _RESERVED_KEYS:
        return f"{key}_"
    name = re.sub(r"[*\\\x00-\x1f]|\.(?=\.)|^/", "_", _rename_system_key(key))
    return name.encode()[:200].decode(errors="ignore")
