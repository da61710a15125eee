"""Manage the top-level files of an adapter folder: the trainer's usual files, and `best/`.

Several runs can share an adapter folder, but its top-level files all belong to one of them, the
owner. A new run replaces them no earlier than the trainer would if it ran without mlx-report.
"""

import contextlib
import errno
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from mlx_report.runs import migrations
from mlx_report.runs.best import get_best_folder, list_rolled_back_folders, read_best_score
from mlx_report.runs.checkpoints import list_checkpoints
from mlx_report.runs.layout import (
    ADAPTER_CONFIG_FILE,
    BEST_DIR,
    REPORT_FILE,
    WEIGHTS_FILE,
    format_weights_filename,
    parse_weights_step,
)
from mlx_report.runs.ownership import Claim, find_owner, record_claim
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.utils.files import (
    atomic_file,
    atomic_path,
    compute_checksum,
    deduplicate_file,
    get_disk_usage,
    link_or_copy,
    lock_folder,
    remove_path,
    sync_folder,
    temporary_path,
)
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError, warn

# Writes the files of one save into the folder that it is given.
SaveWriter = Callable[[Path], None]

# How a resumed run was selected: as the folder's owner, or chosen by the user. None for a new run.
ResumeKind = Literal["owner", "chosen"] | None

_STARTUP_BYTES = 2**16  # Enough for a run's first files.
_COPY_BUFFER_BYTES = 2**22
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class BestFolder:
    """Keeps `<adapter folder>/best` in sync with one run's best weights.

    It is a real folder rather than a symlink, so that `tar`, `cp -r` and uploads get the weights.
    Its files are copies or clones. mlx-lm writes files in place, so through a hard link it could
    overwrite the run's own best weights.
    """

    def __init__(self, adapter_folder: Path, run_folder: Path) -> None:
        self.path = adapter_folder / BEST_DIR
        self._source = run_folder / BEST_DIR
        self._has_taken_over = False
        self._has_warned = False

    def is_managed(self) -> bool:
        """Return whether mlx-report created the folder, rather than the user or another tool."""
        has_score = not self.path.is_symlink() and read_best_score(self.path) is not None
        return has_score or migrations.is_best_folder_of_version_0_1(self.path)

    def is_free(self) -> bool:
        """Return whether the folder holds no trained weights of another run."""
        score = read_best_score(self.path)
        return score is None or score.step == 0 or score == read_best_score(self._source)

    def update(self) -> None:
        """Copy the run's best weights into the folder, or clear it if the run has none."""
        has_best = read_best_score(self._source) is not None
        if (self.path.exists() or self.path.is_symlink()) and not self.is_managed():
            if has_best and not self._has_warned:
                warn(
                    f"{self.path} was not written by mlx-report, so it is left unchanged. The "
                    f"best weights are in {self._source}"
                )
                self._has_warned = True
            return
        try:
            self._take_over()
            if has_best:
                self._copy_from_run()
                deduplicate_file(self._source / WEIGHTS_FILE, self.path / WEIGHTS_FILE)
            else:
                self._clear()
        except OSError as error:
            self._clear()  # Older weights must not be mistaken for the best.
            warn(f"cannot copy the best weights to {self.path}: {error.strerror}")

    def _take_over(self) -> None:
        """Claim the folder for this run, first renaming it if its weights exist nowhere else."""
        migrations.remove_version_0_1_markers(self.path)
        score = read_best_score(self.path)
        if not self._has_taken_over:
            run_folder = self._source.parent
            run_scores = [read_best_score(best) for best in run_folder.parent.glob("*/best*")]
            if score is not None and score not in run_scores:
                backup = self.path.with_name(f"{BEST_DIR}-before-{run_folder.name}")
                self.path.rename(backup)
                warn(
                    f"the weights in {self.path} do not belong to any run here, so they were "
                    f"backed up to {backup}"
                )
        self._has_taken_over = True

    def _copy_from_run(self) -> None:
        if self.path.exists():
            self._copy_files_into(self.path)
        else:
            with atomic_path(self.path) as new_folder:
                self._copy_files_into(new_folder)

    def _copy_files_into(self, folder: Path) -> None:
        for name in (ADAPTER_CONFIG_FILE, WEIGHTS_FILE):
            path = self._source / name
            if path.exists():
                with path.open("rb") as source, atomic_file(folder / name) as target:
                    shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)

    def _clear(self) -> None:
        """Remove the folder's weights and config, but only once this run has taken it over."""
        if not self._has_taken_over:
            return
        for name in (WEIGHTS_FILE, ADAPTER_CONFIG_FILE, ".DS_Store"):
            remove_path(self.path / name)
        with contextlib.suppress(OSError):
            self.path.rmdir()


class AdapterFolder:
    """Writes one run's saves to the top level of its adapter folder. Only rank 0 has one.

    Args:
        weights_file: The top-level weights file, which need not exist yet.
        resumed_as: How the run was selected for resuming, or None if it is new.

    Attributes:
        is_owner: Whether the top-level files belong to this run.
    """

    def __init__(
        self, *, weights_file: Path, run_folder: Path, run_id: str, resumed_as: ResumeKind
    ) -> None:
        self.path = weights_file.parent
        self._weights_file = weights_file
        self._run_folder = run_folder
        self._run_id = run_id
        self._best = BestFolder(self.path, run_folder)
        self._claim = find_owner(weights_file)

        has_weights = weights_file.exists()
        is_free = not has_weights and self._best.is_free()
        is_claimed = self._claim is not None and self._claim.run == run_id
        self.is_owner = is_free or is_claimed or (resumed_as == "owner" and has_weights)
        # A new run overwrites unknown weights, as the trainer would. Nobody expects a resume to.
        self._needs_backup = resumed_as == "chosen" and self._claim is None and has_weights

    @property
    def saved_step(self) -> int:
        """The step of the top-level weights if they are this run's, and otherwise 0."""
        if self._claim is None or self._claim.run != self._run_id:
            return 0
        return self._claim.step

    def can_save_without_loss(self, step: int) -> bool:
        """Return whether saving `step` would replace only earlier weights of this same run."""
        return self.is_owner and step > self.saved_step

    def sync_best(self) -> None:
        """Update `best/` from this run, unless the adapter folder still belongs to another."""
        if self.is_owner:
            self._best.update()

    def save(self, write: SaveWriter, step: int, size: int, *, final: bool) -> int:
        """Write a save to the top level, deleting mlx-report's own files if the disk is full.

        Args:
            size: The approximate size of the weights, in bytes.
            final: Whether these are the final weights, rather than an intermediate save.

        Returns:
            The checksum of the weights file.

        Raises:
            OSError: The files cannot be written, even after freeing space.
        """
        if self._needs_backup:
            self._back_up_unknown_weights()
        needed_bytes = size if final else 2 * size
        deletable = self._iter_deletable_paths(needed_bytes, final=final)
        while True:
            try:
                checksum = self._write_and_move(write, step, final=final)
                break
            except OSError as error:
                if error.errno not in _DISK_FULL_ERRNOS:
                    raise
                path = next(deletable, None)
                if path is None:
                    raise
                warn(
                    f"the disk is full; deleting {path} to make room for the weights of step "
                    f"{step:,}"
                )
                remove_path(path)
        if not self.is_owner:
            self.is_owner = True
            self._best.update()
        return checksum

    def deduplicate_weights(self) -> None:
        """Make the top-level, intermediate and checkpoint weights of one step share disk space."""
        if not self.is_owner:
            return
        checkpoints = list_checkpoints(self._run_folder)
        deduplicate_file(self.path / format_weights_filename(self.saved_step), self._weights_file)
        for checkpoint in checkpoints:
            step = int(checkpoint.name)
            if step == self.saved_step:
                source = self._weights_file
            else:
                source = self.path / format_weights_filename(step)
            # If mlx-lm is run in this folder later, it would corrupt a hard-linked checkpoint.
            may_link = checkpoint != checkpoints[-1] and source != self._weights_file
            deduplicate_file(source, checkpoint / WEIGHTS_FILE, may_link=may_link)

    def _back_up_unknown_weights(self) -> None:
        """Keep top-level weights that no run here saved in a `before-<checksum>` folder."""
        backup = self.path / f"before-{compute_checksum(self._weights_file):08x}"
        for name in (ADAPTER_CONFIG_FILE, self._weights_file.name):
            if (self.path / name).exists():
                link_or_copy(self.path / name, backup / name)
        warn(
            f"the weights in {self._weights_file} do not belong to any run here, so they were "
            f"backed up to {backup}"
        )
        self._needs_backup = False

    def _write_and_move(self, write: SaveWriter, step: int, *, final: bool) -> int:
        """Stage a save in a temporary folder, move it into place, and return its checksum."""
        with temporary_path(self.path) as staging:
            staging.mkdir()
            write(staging)
            staged_weights = staging / self._weights_file.name
            checksum = compute_checksum(staged_weights)
            if step < self.saved_step and not final:
                # A resumed run is repeating steps, so the top-level weights are still newer.
                remove_path(staged_weights)
            else:
                claim = Claim(run=self._run_id, step=step, checksum=checksum)
                record_claim(self.path, claim, self._claim)
                self._claim = claim
            config_last = sorted(
                staging.iterdir(), key=lambda path: path.name == ADAPTER_CONFIG_FILE
            )
            for path in config_last:
                if path.is_dir():
                    remove_path(self.path / path.name)
                if not path.name.startswith("."):
                    path.replace(self.path / path.name)
        sync_folder(self.path)
        return checksum

    def _iter_deletable_paths(self, needed_bytes: int, *, final: bool) -> Iterator[Path]:
        """Yield the paths that may be deleted to make room for a save, least useful first.

        Nothing is yielded if deleting all of them would still not free enough space.
        """
        checkpoints = list_checkpoints(self._run_folder)
        paths = [*checkpoints[:-1], *_list_deletable_files_of_ended_runs(self.path)]
        if self.is_owner and self._best.is_managed():
            paths.append(self._best.path)
        paths.extend(list_rolled_back_folders(self._run_folder))
        paths.extend(checkpoints[-1:])
        paths.append(get_best_folder(self._run_folder))
        paths.extend(get_best_folder(run) for run in _list_ended_runs(self.path))
        if final:
            paths.append(self._weights_file)  # The trainer would overwrite them in place.

        paths = [path for path in paths if path.exists()]
        free_bytes = shutil.disk_usage(self._run_folder.parent).free
        if free_bytes + sum(map(get_disk_usage, paths)) >= needed_bytes:
            yield from paths


def make_room_to_start(folder: Path) -> None:
    """If the disk is full, delete earlier runs' reports and checkpoints until a run can start.

    Our own files must not block a run that the trainer alone could have started.
    """
    if not _is_disk_full(folder):
        return
    for path in _list_deletable_files_of_ended_runs(folder):
        warn(f"the disk is full; deleting {path} to make room for a new run")
        remove_path(path)
        if not _is_disk_full(folder):
            return


def _is_disk_full(folder: Path) -> bool:
    """Test for a full disk with a small write, since some network drives always report 0 free."""
    try:
        with temporary_path(folder) as probe:
            probe.write_bytes(os.urandom(_STARTUP_BYTES))  # Zeros might be compressed away.
    except OSError as error:
        return error.errno in _DISK_FULL_ERRNOS
    return False


def _list_deletable_files_of_ended_runs(folder: Path) -> list[Path]:
    """List ended runs' HTML reports, which can be regenerated, and then their checkpoints."""
    reports = []
    older_checkpoints = []
    latest_checkpoints = []
    for run in _list_ended_runs(folder):
        if (run / REPORT_FILE).exists():
            reports.append(run / REPORT_FILE)
        checkpoints = list_checkpoints(run)
        older_checkpoints.extend(checkpoints[:-1])
        latest_checkpoints.extend(checkpoints[-1:])
    return [*reports, *older_checkpoints, *latest_checkpoints]


def _list_ended_runs(folder: Path) -> list[Path]:
    """List the folders of the ended runs that a launcher made, oldest first.

    Runs of hand-written loops are excluded, because a checkpoint may be their only weights.
    """
    runs = reversed(list_runs_in_log_dir(folder))
    return [run.path for run in runs if run.status != "running" and run.launcher is not None]


@contextlib.contextmanager
def lock_adapter_folder(folder: Path) -> Iterator[None]:
    """Create an adapter folder if needed, and hold an exclusive lock on it.

    Raises:
        UsageError: Another launcher holds the lock.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_folder(folder, wait=False))
        except BlockingIOError:
            raise UsageError(
                f"{folder} is in use by another training run, and the two would overwrite each "
                "other's weights. Choose another folder, or follow that run with: mlx_report "
                f"watch {shlex.quote(str(folder))}"
            ) from None
        yield


def warn_about_overwritten_saves(folder: Path, save_steps: range) -> None:
    """Warn if saving at `save_steps` will overwrite intermediate checkpoints in the folder."""
    existing_steps = map(parse_weights_step, folder.glob(f"*_{WEIGHTS_FILE}"))
    overwritten = sorted(step for step in existing_steps if step is not None and step in save_steps)
    if overwritten:
        first_file = folder / format_weights_filename(overwritten[0])
        warn(
            "this run starts at step 1 and will overwrite "
            f"{format_count(len(overwritten), 'intermediate checkpoint')}, starting with "
            f"{first_file}. Use another --adapter-path to keep them, or --resume to continue a run"
        )
