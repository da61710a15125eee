"""Sending a stored run to trackers, with the same sync workers as during training."""

import contextlib
from collections.abc import Iterator

from mlx_report.callbacks.delivery.offsets import (
    configure_destination,
    format_sync_command,
    list_used_trackers,
    lock_offsets,
    read_sync_offset,
)
from mlx_report.callbacks.delivery.workers import SyncWorker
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
    """Send trackers what they lack of a stored run or, with `again`, all of it.

    Yields:
        Whether a tracker now has the run, and a message that says so. There is one pair for each
        tracker, or for each rank if the tracker takes all ranks.
    """
    if not trackers:
        return
    if run.status != "running":
        wait_for_companion(run.path)
    with lock_offsets(run.path):
        run = StoredRun(run.path)  # It may have changed during the wait.
        for name, tracker in trackers.items():
            takes_all_ranks = getattr(tracker, "all_ranks", False)
            ranks = run.ranks if takes_all_ranks else run.ranks[:1]
            for rank in ranks:
                label = f"{name} (rank {rank})" if takes_all_ranks else name
                is_complete, outcome = _sync_rank(run, rank, name, tracker, again=again)
                yield is_complete, f"{label} {outcome}"


def _sync_rank(
    run: StoredRun, rank: int, name: str, tracker: Tracker, *, again: bool
) -> tuple[bool, str]:
    """Send one rank's journal to one tracker.

    Returns:
        Whether the tracker now has it, and the rest of a sentence that begins with its name.
    """
    info = _build_run_info(run, rank)
    try:
        offset_path, _ = configure_destination(name, tracker, info)
    except UsageError as error:
        return False, f"was skipped: {error}"
    if offset_path is None:
        return False, "is disabled in its own settings, so nothing was sent"
    sync_offset = read_sync_offset(offset_path)
    wants_online = not getattr(tracker, "is_set_offline", lambda: False)()
    if sync_offset.open and run.status == "running":
        return True, "is already receiving this run live"
    needs_upload = sync_offset.offline and wants_online
    if sync_offset.is_up_to_date(info) and not again and not needs_upload:
        where = " offline" if sync_offset.offline else ""
        return True, f"already has this run{where} (use --again to resend it)"
    worker = SyncWorker(name, tracker, info, again=again)
    worker.request(run.status)
    worker.wait()
    return _describe_outcome(worker, wants_online=wants_online)


def _describe_outcome(worker: SyncWorker, *, wants_online: bool) -> tuple[bool, str]:
    """Return whether a finished worker delivered the run, and the words that say so."""
    if not worker.is_complete:
        return False, "did not receive the whole run"
    if worker.is_offline and wants_online:
        return False, "has this run only in its offline files. Log in, then sync again"
    what = format_count(worker.sent_count, "record") if worker.sent_count else "the run's labels"
    where = ", offline" if worker.is_offline else ""
    return True, f"received {what}{where}"


def sync_new_records(run: StoredRun, report_to: str | None = None) -> Iterator[str]:
    """Send trackers what is new in a run, and yield a message for each tracker.

    Args:
        run: The run to send.
        report_to: The trackers' names. By default, those that the run has reported to. For a run
            from another machine, the default is only to yield the command that would send it.
    """
    trackers = resolve_trackers(report_to)
    used_names = list_used_trackers(run.path) if report_to is None else []
    machine = run.environment.get("machine")
    host = run.environment.get("host")
    if used_names and not is_this_machine(machine, host):
        command = format_sync_command(run.path, used_names)
        yield f"This run is from another machine. To update its trackers, run: {command}"
    else:
        for name in used_names:
            with contextlib.suppress(ImportError):  # Its SDK has been uninstalled since.
                trackers |= resolve_trackers(name)
    for _, message in sync_run(run, trackers, again=False):
        yield message


def _build_run_info(run: StoredRun, rank: int) -> RunInfo:
    """Return what a tracker is told about one rank of a stored run."""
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
        group=run.group,
        job_type=run.job_type,
        entity=run.entity,
    )
