"""From a reporter's settings to an open run, on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    "make it with Reporter(distributed=False)"
)


@dataclass(frozen=True)
class ReporterSettings:
    """The arguments of a `Reporter`, checked."""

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
    for_companion: list[str]  # names among `trackers`
    notify: list[str]
    config_is_final: bool = False  # A launcher trains with exactly this config.

    @property
    def folder(self) -> Path:
        return self.log_dir.expanduser().resolve()

    @property
    def run_name(self) -> str:
        return escape_surrogates(str(self.name or self.folder.name or "run"))

    def job(self) -> Group | None:
        """The ranks that share the run, or None if this process has it alone."""
        group = find_group(self.group) if self.distributed else None
        return group if group is not None and get_world_size(group) > 1 else None


def merged_config(chain: Sequence[ReporterSettings]) -> dict[str, Any]:
    """The config of a chain of reporters, not yet masked. An outer one's values win."""
    configs = [to_json_config(each.config) for each in reversed(chain)]
    if not any(link.config_is_final for link in chain):
        for tracker in (tracker for link in chain for tracker in link.trackers.values()):
            if hasattr(tracker, "config_overrides"):  # a sweep's trial
                configs.append(to_json_config(tracker.config_overrides()))
    return {key: value for config in configs for key, value in config.items()}


def open_run(chain: Sequence[ReporterSettings], resume: str | None, step: int | None) -> LiveRun:
    """Open a new run, or the one named `resume`, for a chain of reporters, outermost first.

    Raises:
        OSError: The run's folder cannot be written.
        UsageError: The run to resume is missing, damaged or still being written.
    """
    settings, config = chain[0], merged_config(chain)
    group, masker = settings.job(), Masker(_with_secrets(chain, config))
    rank, size = (0, 1) if group is None else (get_rank(group), get_world_size(group))
    project = escape_surrogates(str(settings.project)) if settings.project else None
    environment = masker.mask_settings(to_json_config(describe_environment()))
    header = create_header(
        settings.run_name, project, masker.mask_settings(config), environment, size
    )
    header.objective = given = _objective_of(chain)
    header.tags = parse_tags(_tags_of(chain, masker))
    if resume is not None and rank == 0:
        wait_for_companion(settings.folder / RUNS_DIR / resume, 2 * settings.finish_timeout)
        header = _resumed(read_header(settings.folder / RUNS_DIR / resume), header)
    if group is not None:  # Ranks may not share a disk, so they cannot agree through one.
        with warn_if_slow(_WAITING_FOR_RANKS):
            header = msgspec.json.decode(broadcast(msgspec.json.encode(header), group), type=Header)
    path = settings.folder / RUNS_DIR / (resume or header.id)
    labels = read_labels(path)
    info = RunInfo(
        id=header.id,
        name=labels.name or header.name,
        project=header.project,
        config=header.config,
        path=path,
        log_dir=settings.folder,
        rank=rank,
        world_size=size,
        finish_timeout=settings.finish_timeout,
        collect_metadata=is_metadata_safe(masker),
        tags=tuple(labels.apply_to_tags(header.tags)),
        note=labels.note,
    )
    run = LiveRun(info, header, masker, objective_is_settled=given is not None)
    if resume is not None:
        run.resume_at(step)
    elif step is not None:
        run.skip_to(step)
    if settings.system_interval is not None:
        run.sample_machine(settings.system_interval)
    return run


def add_settings(run: LiveRun, chain: Sequence[ReporterSettings]) -> None:
    """Those of reporters that come to a run that is open. What the run has been given stays."""
    config, header, masker = merged_config(chain), run.journal.header, run.masker
    masker.learn(_with_secrets(chain, config))
    tags = parse_tags(header.tags + _tags_of(chain, masker))
    run.journal.amend_header(config=masker.mask_settings(config) | header.config, tags=tags)
    if objective := _objective_of(chain):
        run.propose(objective, settle=True)


def _objective_of(chain: Sequence[ReporterSettings]) -> MonitoredMetric | None:
    return next((each.objective for each in chain if each.objective), None)


def _tags_of(chain: Sequence[ReporterSettings], masker: Masker) -> list[str]:
    return [masker.mask_text(tag) for each in chain for tag in each.tags]


def _with_secrets(chain: Sequence[ReporterSettings], config: dict[str, Any]) -> dict[str, Any]:
    targets = [target for each in chain for target in each.notify]
    return {"config": config, "notify": targets}


def _resumed(stored: Header, fresh: Header) -> Header:
    return msgspec.structs.replace(
        stored,
        config=stored.config | fresh.config,
        # The config's relative paths are now as seen from here.
        environment=stored.environment | {"directory": fresh.environment["directory"]},
        objective=fresh.objective or stored.objective,
        resumed=fresh.started,
        tags=parse_tags(stored.tags + fresh.tags),
    )
