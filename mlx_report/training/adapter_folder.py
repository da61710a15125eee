"""The files at the top of an adapter folder: those that the trainer would write, and `best`.

They all belong to one run, and change hands no earlier than they would under the trainer alone.


`best` at the top of an adapter folder: a copy of the owning run's best weights.

It is a real folder, so that `tar`, `cp -r` and an upload get the weights. It is a copy or a
clone. With a hard link, mlx-lm would reach the run's own, since it writes in place.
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

Writer = Callable[[Path], None]  # writes a save's files into the folder that it is given
Resumed = Literal["owner", "chosen"] | None

_ROOM_TO_START = 2**16  # bytes, for a run's first files
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class BestFolder:
    """Keeps `<adapter folder>/best` in line with one run's best weights."""

    def __init__(self, adapter_folder: Path, run: Path) -> None:
        self.path, self._source = adapter_folder / BEST_DIR, run / BEST_DIR
        self._shows_this_run = self._complained = False

    def is_ours(self) -> bool:
        """Whether mlx-report made it."""
        is_labelled = not self.path.is_symlink() and read_best_score(self.path) is not None
        return is_labelled or migrations.is_best_folder_of_version_0_1(self.path)

    def is_free(self) -> bool:
        """Whether it holds no other run's trained weights."""
        label = read_best_score(self.path)
        return label is None or label.step == 0 or label == read_best_score(self._source)

    def update(self) -> None:
        """Copy the run's best weights here or, if it has none, leave none."""
        has_best = read_best_score(self._source) is not None
        if (self.path.exists() or self.path.is_symlink()) and not self.is_ours():
            if has_best and not self._complained:
                warn(f"{self.path} is not ours and is left alone; the best is in {self._source}")
                self._complained = True
            return
        try:
            self._make_way()
            if has_best:
                self._copy()
                deduplicate_file(self._source / WEIGHTS_FILE, self.path / WEIGHTS_FILE)
            else:
                self._clear()
        except OSError as error:
            self._clear()  # Older weights must not pass for the best.
            warn(f"cannot copy the best weights to {self.path}: {error.strerror}")

    def _make_way(self) -> None:
        """Another run's weights may go only if that run still has them."""
        migrations.remove_version_0_1_markers(self.path)
        label, runs = read_best_score(self.path), self._source.parent.parent
        if not self._shows_this_run and label not in (
            None,
            *map(read_best_score, runs.glob("*/best*")),
        ):
            aside = self.path.rename(
                self.path.with_name(f"{BEST_DIR}-before-{self._source.parent.name}")
            )
            warn(f"no run here has the weights that were in {self.path}, so they are in {aside}")
        self._shows_this_run = True

    def _copy(self) -> None:
        with (
            contextlib.nullcontext(self.path)
            if self.path.exists()
            else atomic_path(self.path) as folder
        ):
            for name in (ADAPTER_CONFIG_FILE, WEIGHTS_FILE):
                if (self._source / name).exists():
                    with (
                        (self._source / name).open("rb") as source,
                        atomic_file(folder / name) as to,
                    ):
                        shutil.copyfileobj(source, to, 2**22)

    def _clear(self) -> None:
        if self._shows_this_run:
            for name in (WEIGHTS_FILE, ADAPTER_CONFIG_FILE, ".DS_Store"):
                remove_path(self.path / name)
            with contextlib.suppress(OSError):
                self.path.rmdir()


class AdapterFolder:
    """One run's dealings with the top of its adapter folder. Only rank 0 has one.

    Args:
        resumed: How the run came to be continued, if it was: as the folder's `owner`, or `chosen`.
    """

    def __init__(self, weights: Path, run: Path, run_id: str, resumed: Resumed) -> None:
        self.path, self._weights, self._run, self._run_id = weights.parent, weights, run, run_id
        self._best = BestFolder(weights.parent, run)
        self._claim = find_owner(weights)
        is_free = not weights.exists() and self._best.is_free()
        is_claimed = self._claim is not None and self._claim.run == run_id
        self.is_ours = is_free or is_claimed or (resumed == "owner" and weights.exists())
        # A new run overwrites as the trainer would. Nobody expects that of a resume.
        self._keeps_foreign_weights = (
            resumed == "chosen" and self._claim is None and weights.exists()
        )

    @property
    def saved_step(self) -> int:
        """The step of this run's weights at the top, or 0."""
        return self._claim.step if self._claim and self._claim.run == self._run_id else 0

    def would_only_gain(self, step: int) -> bool:
        """Whether a save of this step would replace no weights but earlier ones of this run."""
        return self.is_ours and step > self.saved_step

    def show_best(self) -> None:
        """Bring `best` in line with the run's own, unless the folder is still another run's."""
        if self.is_ours:
            self._best.update()

    def save(self, write: Writer, step: int, size: int, *, final: bool) -> int:
        """Put a save's files in place, giving up our own if need be. Returns the weights' checksum.

        Args:
            size: About how many bytes the weights take.
            final: They are the result, and not one of the saves along the way.

        Raises:
            OSError: They cannot be written even so.
        """
        if self._keeps_foreign_weights:
            self._set_the_top_aside()
        spare = self._spare_files(size if final else 2 * size, final=final)
        while True:
            try:
                written = self._put_in_place(write, step, final=final)
                break
            except OSError as error:
                if error.errno not in _NO_ROOM or (path := next(spare, None)) is None:
                    raise
                warn(f"the disk is full, so {path} makes way for the weights of step {step:,}")
                remove_path(path)
        if not self.is_ours:
            self.is_ours = True
            self._best.update()
        return written

    def share_bytes(self) -> None:
        """The top, a numbered file and a checkpoint of one step hold the same weights."""
        if not self.is_ours:
            return
        folder, checkpoints = self.path, list_checkpoints(self._run)
        deduplicate_file(folder / format_weights_filename(self.saved_step), self._weights)
        for each in checkpoints:
            step, is_only_a_spare = int(each.name), each != checkpoints[-1]
            source = (
                self._weights if step == self.saved_step else folder / format_weights_filename(step)
            )
            # mlx-lm, run here later, would spoil a linked checkpoint.
            may_link = is_only_a_spare and source != self._weights
            deduplicate_file(source, each / WEIGHTS_FILE, may_link=may_link)

    def _set_the_top_aside(self) -> None:
        aside = self._weights.with_name(f"before-{compute_checksum(self._weights):08x}")
        for name in (ADAPTER_CONFIG_FILE, self._weights.name):
            if self._weights.with_name(name).exists():
                link_or_copy(self._weights.with_name(name), aside / name)
        warn(f"no run here has the weights in {self._weights}, so they are kept in {aside}")
        self._keeps_foreign_weights = False

    def _put_in_place(self, write: Writer, step: int, *, final: bool) -> int:
        folder, name = self.path, self._weights.name
        with temporary_path(folder) as draft:
            draft.mkdir()
            write(draft)
            written = compute_checksum(draft / name)
            if step < self.saved_step and not final:  # A resume is catching up with the top.
                remove_path(draft / name)
            else:
                claim = Claim(self._run_id, step, written)
                record_claim(folder, claim, self._claim)
                self._claim = claim
            for path in sorted(draft.iterdir(), key=lambda path: path.name == ADAPTER_CONFIG_FILE):
                if path.is_dir():
                    remove_path(folder / path.name)
                if not path.name.startswith("."):
                    path.replace(folder / path.name)
        sync_folder(folder)
        return written

    def _spare_files(self, needed: int, *, final: bool) -> Iterator[Path]:
        """What may go, the least useful first. Nothing, if all of it would not be enough."""
        checkpoints = list_checkpoints(self._run)
        paths = [
            *checkpoints[:-1],
            *_dispensable_files(self.path),
            *([self._best.path] if self.is_ours and self._best.is_ours() else []),
            *list_rolled_back_folders(self._run),
            *checkpoints[-1:],
            get_best_folder(self._run),
            *map(get_best_folder, _ended_runs(self.path)),
            *([self._weights] if final else []),  # The trainer would write over them in place.
        ]
        paths = [path for path in paths if path.exists()]
        if shutil.disk_usage(self._run.parent).free + sum(map(get_disk_usage, paths)) >= needed:
            yield from paths


def make_room_to_start(folder: Path) -> None:
    """Earlier runs' files must not keep a run from starting where the trainer alone could."""
    if not _is_full(folder):
        return
    for path in _dispensable_files(folder):
        warn(f"the disk is full, so {path} makes way for a new run")
        remove_path(path)
        if not _is_full(folder):
            return


def _is_full(folder: Path) -> bool:
    """Try a small write. Some network drives report no free space however much they have."""
    try:
        with temporary_path(folder) as probe:
            probe.write_bytes(os.urandom(_ROOM_TO_START))  # Zeros might be compressed away.
    except OSError as error:
        return error.errno in _NO_ROOM
    return False


def _dispensable_files(folder: Path) -> list[Path]:
    """The pages of earlier runs, which can be made again, and then their checkpoints."""
    runs = _ended_runs(folder)
    pages = [run / REPORT_FILE for run in runs if (run / REPORT_FILE).exists()]
    older = [each for run in runs for each in list_checkpoints(run)[:-1]]
    return [*pages, *older, *(each for run in runs for each in list_checkpoints(run)[-1:])]


def _ended_runs(folder: Path) -> list[Path]:
    """Those of the launchers, oldest first. A hand-written loop's checkpoint may be all it has."""
    ended = (run for run in reversed(list_runs_in_log_dir(folder)) if run.status != "running")
    return [run.path for run in ended if run.launcher is not None]


@contextlib.contextmanager
def lock_adapter_folder(folder: Path) -> Iterator[None]:
    """Hold an adapter folder. Raises UsageError if another launcher does."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_folder(folder, wait=False))
        except BlockingIOError:
            raise UsageError(
                f"{folder} is in use: another launcher is still running there, and the two would "
                f"overwrite each other's weights. Choose another folder, or see: mlx_report watch "
                f"{shlex.quote(str(folder))}"
            ) from None
        yield


def warn_of_overwriting(folder: Path, steps: range) -> None:
    present = map(parse_weights_step, folder.glob(f"*_{WEIGHTS_FILE}"))
    doomed = sorted(step for step in present if step is not None and step in steps)
    if doomed:
        warn(
            f"this run counts from step 1 and will overwrite "
            f"{format_count(len(doomed), 'numbered file')}, from {folder / format_weights_filename(doomed[0])} "
            "on. Another --adapter-path keeps them, and --resume continues a run"
        )
