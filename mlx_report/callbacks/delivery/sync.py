"""Sending a stored run to trackers: the same relays as in training, started late."""

import contextlib
from collections.abc import Iterator

from mlx_report.callbacks.delivery.offsets import (
    read_receipt,
    receipt_for,
    sole_sender,
    sync_command,
    trackers_served,
)
from mlx_report.callbacks.delivery.workers import Relay
from mlx_report.integrations.trackers.protocol import Tracker
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.runs.layout import RUNS_DIR
from mlx_report.runs.liveness import wait_for_companion
from mlx_report.runs.records import RunInfo
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError
from mlx_report.utils.system.environment import is_metadata_safe, is_this_machine
from mlx_report.utils.system.secrets import Masker


def sync_run(
    run: StoredRun, trackers: dict[str, Tracker], *, again: bool
) -> Iterator[tuple[bool, str]]:
    """For each tracker, yield whether it now has the run, and a line that says so."""
    if not trackers:
        return
    if run.status != "running":
        wait_for_companion(run.path)
    with sole_sender(run.path):
        yield from _send(StoredRun(run.path), trackers, again=again)


def _send(
    run: StoredRun, trackers: dict[str, Tracker], *, again: bool
) -> Iterator[tuple[bool, str]]:
    for name, tracker in trackers.items():
        all_ranks = getattr(tracker, "all_ranks", False)
        for rank in run.ranks if all_ranks else run.ranks[:1]:
            label = f"{name} (rank {rank})" if all_ranks else name
            info = _info(run, rank)
            try:
                path, _ = receipt_for(name, tracker, info)
            except UsageError as error:
                yield False, f"{label} is not told: {error}"
                continue
            if path is None:
                yield False, f"{label} is disabled in its own settings, so nothing was sent"
                continue
            receipt = read_receipt(path)
            wants_online = not getattr(tracker, "is_set_offline", lambda: False)()
            if receipt.open and run.status == "running":
                yield True, f"{label} is being fed by the run itself"
            elif receipt.covers(info) and not again and not (receipt.offline and wants_online):
                where = " offline" if receipt.offline else ""
                yield True, f"{label} already has this run{where} (--again sends it once more)"
            else:
                relay = Relay(name, tracker, info, again=again)
                relay.request(run.status)
                relay.wait()
                yield _outcome(label, relay, wants_online=wants_online)


def _outcome(label: str, relay: Relay, *, wants_online: bool) -> tuple[bool, str]:
    if not relay.complete:
        return False, f"{label} is not complete"
    if relay.is_offline and wants_online:
        return False, f"{label} has this run only in its offline files. Log in, and sync again"
    what = format_count(relay.delivered, "record") if relay.delivered else "the run's labels"
    return True, f"{label} got {what}{', offline' if relay.is_offline else ''}"


def sync_new_records(run: StoredRun, report_to: str | None = None) -> Iterator[str]:
    """Send what is new of a run, and yield a line for each tracker.

    By default they are those that the run reported to, unless it is from another machine.
    """
    trackers = resolve_trackers(report_to)
    served = trackers_served(run.path) if report_to is None else []
    machine, host = run.environment.get("machine"), run.environment.get("host")
    if served and not is_this_machine(machine, host):
        command = sync_command(run.path, served)
        yield f"This run is from another machine. To tell its trackers: {command}"
    else:
        for name in served:
            with contextlib.suppress(ImportError):  # Its SDK has been removed since.
                trackers |= resolve_trackers(name)
    for _, line in sync_run(run, trackers, again=False):
        yield line


def _info(run: StoredRun, rank: int) -> RunInfo:
    path = run.path.resolve()
    return RunInfo(
        id=run.id,
        name=run.name,
        project=run.project,
        config=run.config,
        path=path,
        log_dir=path.parent.parent if path.parent.name == RUNS_DIR else path,
        rank=rank,
        world_size=run.world_size,
        collect_metadata=is_metadata_safe(Masker()),
        tags=tuple(run.tags),
        note=run.note,
    )
