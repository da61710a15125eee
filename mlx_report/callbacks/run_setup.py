"""A reporter's settings, and opening a run from them on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.callbacks.live_run import LiveRun
from mlx_report.integrations.trackers.protocol import Tracker
from mlx_report.runs.labels import parse_tags, read_labels
from mlx_report.runs.layout import RUNS_DIR, Header, create_header, read_header
from mlx_report.runs.liveness import wait_for_companion
from mlx_report.runs.records import RunInfo
from mlx_report.utils.config import to_json_config
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import warn_if_slow
from mlx_report.utils.metrics import MonitoredMetric
from mlx_report.utils.ranks import Group, broadcast, find_group, get_rank, get_world_size
from mlx_report.utils.system.environment import describe_environment, is_metadata_safe
from mlx_report.utils.system.secrets import Masker

_WAITING_FOR_RANKS = (
    "still waiting for the other ranks to start their reporters. If only this rank has one, "
    "create it with Reporter(distributed=False)"
)


@dataclass(frozen=True)
class ReporterSettings:
    """The validated arguments of a `Reporter`.

    Attributes:
        trackers: The trackers, by name.
        group: The `mx.distributed` group, if the user gave one.
        labels: The run's `group`, `job_type`, `entity` and `note`, where the user gave them.
        objective: The monitored metric, if the user named one.
        companion_trackers: The names of the trackers to run in the companion process.
        notify: The notification targets.
        wants_page: Start the companion process for the HTML report, even if it has no other work.
        config_is_final: A launcher trains with exactly this config, so a tracker's hyperparameter
            sweep cannot override it.
    """

    trackers: dict[str, Tracker]
    project: str | None
    log_dir: Path
    config: Any
    name: str | None
    finish_timeout: float
    system_interval: float | None
    group: Group | None
    distributed: bool
    objective: MonitoredMetric | None
    tags: list[str]
    labels: dict[str, str]
    companion_trackers: list[str]
    notify: list[str]
    wants_page: bool = False
    config_is_final: bool = False

    @property
    def folder(self) -> Path:
        """The absolute path of `log_dir`."""
        return self.log_dir.expanduser().resolve()

    @property
    def run_name(self) -> str:
        """The run's name, which defaults to that of `log_dir`."""
        return escape_surrogates(str(self.name or self.folder.name or "run"))

    def find_distributed_group(self) -> Group | None:
        """Return the group of ranks that share the run, or None for a single process."""
        if not self.distributed:
            return None
        group = find_group(self.group)
        if group is None or get_world_size(group) <= 1:
            return None
        return group


def _merge_configs(chain: Sequence[ReporterSettings]) -> dict[str, Any]:
    """Merge the configs of a chain of reporters, without masking secrets.

    An outer reporter's values win over an inner one's. The values that a tracker already has, from
    a hyperparameter sweep or from a run that the user has opened, win over both.
    """
    merged: dict[str, Any] = {}
    for settings in reversed(chain):
        merged.update(to_json_config(settings.config))
    if any(settings.config_is_final for settings in chain):
        return merged
    for settings in chain:
        for tracker in settings.trackers.values():
            if hasattr(tracker, "config_overrides"):
                merged.update(to_json_config(tracker.config_overrides()))
    return merged


def build_masked_config(chain: Sequence[ReporterSettings]) -> dict[str, Any]:
    """Return the config that a new run of these reporters would store."""
    config = _merge_configs(chain)
    masked: dict[str, Any] = Masker(_collect_secret_sources(chain, config)).mask_settings(config)
    return masked


def _collect_secret_sources(
    chain: Sequence[ReporterSettings], config: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings in which a `Masker` should look for secrets.

    A notification URL is a secret too, wherever in the config it appears.
    """
    targets = [target for settings in chain for target in settings.notify]
    return {"config": config, "notify": targets}


def open_run(chain: Sequence[ReporterSettings], resume: str | None, step: int | None) -> LiveRun:
    """Open a new run or resume a stored one. Every rank must call this.

    A resume waits until the earlier process has finished sending to its trackers. The sampling of
    system metrics starts here.

    Args:
        chain: The settings of the reporters that share the run, outermost first.
        resume: The id of the run to resume.
        step: The number of steps already done. A resumed run is rolled back to it.

    Raises:
        OSError: The run's folder cannot be written.
        UsageError: The run to resume is missing, damaged or still being written.
    """
    settings = chain[0]
    config = _merge_configs(chain)
    group = settings.find_distributed_group()
    masker = Masker(_collect_secret_sources(chain, config))
    rank = 0 if group is None else get_rank(group)
    world_size = 1 if group is None else get_world_size(group)
    runs_folder = settings.folder / RUNS_DIR

    header = _build_header(chain, config, masker, world_size)
    if resume is not None and rank == 0:
        wait_for_companion(runs_folder / resume, 2 * settings.finish_timeout)
        header = _update_resumed_header(read_header(runs_folder / resume), header)
    if group is not None:  # Ranks may not share a disk, so they cannot agree through a file.
        with warn_if_slow(_WAITING_FOR_RANKS):
            header = msgspec.json.decode(broadcast(msgspec.json.encode(header), group), type=Header)

    path = runs_folder / (resume or header.id)
    labels = read_labels(path)
    info = RunInfo(
        id=header.id,
        name=labels.name or header.name,
        project=header.project,
        config=header.config,
        path=path,
        log_dir=settings.folder,
        rank=rank,
        world_size=world_size,
        finish_timeout=settings.finish_timeout,
        collect_metadata=is_metadata_safe(masker),
        tags=tuple(labels.apply_to_tags(header.tags)),
        note=labels.apply_to_note(header.note),
        group=header.group,
        job_type=header.job_type,
        entity=header.entity,
    )
    run = LiveRun(info, header, masker, is_metric_final=_find_monitored_metric(chain) is not None)
    if resume is not None:
        run.resume_at(step)
    elif step is not None:
        run.skip_to(step)
    if settings.system_interval is not None:
        run.start_system_sampler(settings.system_interval)
    return run


def add_settings(run: LiveRun, chain: Sequence[ReporterSettings]) -> None:
    """Add the config, labels and monitored metric of reporters that join an open run.

    Where they conflict with what the run was given earlier, the earlier values stay.
    """
    config = _merge_configs(chain)
    header = run.journal.header
    run.masker.learn(_collect_secret_sources(chain, config))
    tags = parse_tags(header.tags + _collect_masked_tags(chain, run.masker))
    run.journal.amend_header(config=run.masker.mask_settings(config) | header.config, tags=tags)
    labels = _collect_masked_labels(chain, run.masker)
    new_labels: dict[str, Any] = {
        name: text for name, text in labels.items() if getattr(header, name) is None
    }
    run.journal.amend_header(**new_labels)
    run.info = replace(run.info, config=run.journal.header.config, **new_labels)
    metric = _find_monitored_metric(chain)
    if metric is not None:
        run.propose_metric(metric, final=True)


def _build_header(
    chain: Sequence[ReporterSettings], config: dict[str, Any], masker: Masker, world_size: int
) -> Header:
    """Build the contents of a new run's `run.json`, with secrets masked."""
    settings = chain[0]
    project = escape_surrogates(str(settings.project)) if settings.project else None
    environment = masker.mask_settings(to_json_config(describe_environment()))
    header = create_header(
        settings.run_name, project, masker.mask_settings(config), environment, world_size
    )
    header.objective = _find_monitored_metric(chain)
    header.tags = parse_tags(_collect_masked_tags(chain, masker))
    return msgspec.structs.replace(header, **_collect_masked_labels(chain, masker))


def _find_monitored_metric(chain: Sequence[ReporterSettings]) -> MonitoredMetric | None:
    """Return the monitored metric of the outermost reporter that names one."""
    return next((settings.objective for settings in chain if settings.objective), None)


def _collect_masked_tags(chain: Sequence[ReporterSettings], masker: Masker) -> list[str]:
    return [masker.mask_text(tag) for settings in chain for tag in settings.tags]


def _collect_masked_labels(chain: Sequence[ReporterSettings], masker: Masker) -> dict[str, str]:
    """Merge the reporters' labels. An outer reporter's win over an inner one's."""
    return {
        name: masker.mask_text(text)
        for settings in reversed(chain)
        for name, text in settings.labels.items()
    }


def _update_resumed_header(stored: Header, current: Header) -> Header:
    """Return a stored run's header, updated with the settings of the process that resumes it."""
    return msgspec.structs.replace(
        stored,
        config=stored.config | current.config,
        # The config's relative paths now start from this process's working directory.
        environment=stored.environment | {"directory": current.environment["directory"]},
        objective=current.objective or stored.objective,
        resumed=current.started,
        tags=parse_tags(stored.tags + current.tags),
        group=current.group or stored.group,
        job_type=current.job_type or stored.job_type,
        entity=current.entity or stored.entity,
        note=current.note or stored.note,
    )
