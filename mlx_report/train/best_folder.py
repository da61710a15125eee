"""`best` at the top of an adapter folder: a copy of the owning run's best weights.

It is a real folder, so that `tar`, `cp -r` and an upload get the weights. It is a copy or a
clone. With a hard link, mlx-lm would reach the run's own, since it writes in place.
"""

import contextlib
import shutil
from pathlib import Path

from mlx_report.core.messages import tell
from mlx_report.store import migrations
from mlx_report.store.best import read_label
from mlx_report.store.clones import share_bytes
from mlx_report.store.files import atomic_file, remove, staged
from mlx_report.store.layout import ADAPTER_CONFIG, BEST, WEIGHTS


class BestFolder:
    """Keeps `<adapter folder>/best` in line with one run's best weights."""

    def __init__(self, adapter_folder: Path, run: Path) -> None:
        self.path, self._source = adapter_folder / BEST, run / BEST
        self._shows_this_run = self._complained = False

    def is_ours(self) -> bool:
        """Whether mlx-report made it."""
        is_labelled = not self.path.is_symlink() and read_label(self.path) is not None
        return is_labelled or migrations.is_best_folder_of_version_0_1(self.path)

    def is_free(self) -> bool:
        """Whether it holds no other run's trained weights."""
        label = read_label(self.path)
        return label is None or label.step == 0 or label == read_label(self._source)

    def update(self) -> None:
        """Copy the run's best weights here or, if it has none, leave none."""
        has_best = read_label(self._source) is not None
        if (self.path.exists() or self.path.is_symlink()) and not self.is_ours():
            if has_best and not self._complained:
                tell(f"{self.path} is not ours and is left alone; the best is in {self._source}")
                self._complained = True
            return
        try:
            self._make_way()
            if has_best:
                self._copy()
                share_bytes(self._source / WEIGHTS, self.path / WEIGHTS)
            else:
                self._clear()
        except OSError as error:
            self._clear()  # Older weights must not pass for the best.
            tell(f"cannot copy the best weights to {self.path}: {error.strerror}")

    def _make_way(self) -> None:
        """Another run's weights may go only if that run still has them."""
        migrations.drop_marks_of_version_0_1(self.path)
        label, runs = read_label(self.path), self._source.parent.parent
        if not self._shows_this_run and label not in (None, *map(read_label, runs.glob("*/best*"))):
            aside = self.path.rename(
                self.path.with_name(f"{BEST}-before-{self._source.parent.name}")
            )
            tell(f"no run here has the weights that were in {self.path}, so they are in {aside}")
        self._shows_this_run = True

    def _copy(self) -> None:
        with (
            contextlib.nullcontext(self.path) if self.path.exists() else staged(self.path) as folder
        ):
            for name in (ADAPTER_CONFIG, WEIGHTS):
                if (self._source / name).exists():
                    with (
                        (self._source / name).open("rb") as source,
                        atomic_file(folder / name) as to,
                    ):
                        shutil.copyfileobj(source, to, 2**22)

    def _clear(self) -> None:
        if self._shows_this_run:
            for name in (WEIGHTS, ADAPTER_CONFIG, ".DS_Store"):
                remove(self.path / name)
            with contextlib.suppress(OSError):
                self.path.rmdir()
