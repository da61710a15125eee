"""Which weights, of which step, on which base: the one place that answers it.

Finding the model and the data that stored settings name, from wherever we are now.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec

from mlx_report.runs.best import Score, get_best_folder, list_rolled_back_folders, read_best_score
from mlx_report.runs.checkpoints import is_file_intact, list_checkpoints
from mlx_report.runs.layout import (
    ADAPTER_CONFIG_FILE,
    CHECKPOINTS_DIR,
    HEADER_FILE,
    STARTING_WEIGHTS_FILE,
    TRAINING_CONFIG_FILE,
    WEIGHTS_FILE,
    format_weights_filename,
    parse_weights_step,
)
from mlx_report.runs.ownership import read_claims
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.utils.files import (
    atomic_path,
    deduplicate_file,
    get_file_stamp,
    has_checksum,
    link_or_copy,
)
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.safetensors import hash_arrays
from mlx_report.utils.text_files import decode_text
from mlx_report.utils.training_config import Role, TrainingConfig

AnyRecipe = TypeVar("AnyRecipe", bound=TrainingConfig)
WeightsKind = Literal["best", "last", "checkpoint", "numbered", "rolled back", "other"]


def relocate_paths(training_config: AnyRecipe, folder: Path, began_in: str | None) -> AnyRecipe:
    """The recipe with its relative paths as seen from here.

    Args:
        folder: Where the adapter folder is now. Its whole project may have moved.
        began_in: The working directory of the training, if it is known.
    """
    folder = folder.resolve()
    was = Path(training_config.adapter_path or Path(training_config.adapter_file).parent)
    moved_with_it = was.parts and folder.parts[-len(was.parts) :] == was.parts != folder.parts
    roots = [folder.parents[len(was.parts) - 1]] if moved_with_it else []
    roots += [Path(began_in)] if began_in else []
    found = {}
    for name, path in training_config.values_with_role(Role.PATH).items():
        if isinstance(path, str) and not Path(path).is_absolute():
            root = next((root for root in roots if (root / path).exists()), Path.cwd())
            found[name] = path if root == Path.cwd() else os.path.relpath(root / path)
    return training_config.with_changes(**found)


@dataclasses.dataclass(frozen=True)
class Weights:
    """A file of trained weights, or a whole model's folder.

    Attributes:
        run: The one that made them, if it is one of ours.
        file_stamp: The stamp that `file` had before its step was read.
        name: What to call them in a table.
        copy: A file with the same bytes, which a live run cannot replace.
        start_of: The weights whose training began from these, and whose settings load them.
    """

    file: Path
    file_stamp: tuple[int, ...]
    kind: WeightsKind = "other"
    step: int | None = None
    run: StoredRun | None = None
    name: str = ""
    copy: Path | None = None
    start_of: "Weights | None" = None

    @classmethod
    def from_foreign_file(cls, file: Path) -> Self:
        """Weights that no run of ours is known to have made."""
        return cls(file, get_file_stamp(file), step=parse_weights_step(file))

    def with_name(self, name: str) -> Self:
        return dataclasses.replace(self, name=name)

    @property
    def is_whole_model(self) -> bool:
        return self.file.is_dir()

    @property
    def path(self) -> Path:
        """What mlx-lm would be given, or else the numbered file."""
        return self.file.parent if self.file.name == WEIGHTS_FILE else self.file

    @property
    def score(self) -> Score | None:
        """That which made them the best, if they are or were."""
        return read_best_score(self.file.parent) if self.file.name == WEIGHTS_FILE else None

    @property
    def preferred_path(self) -> Path:
        """A run's best weights have a copy at the top of an adapter folder that it owns."""
        copy = get_best_folder(self.run.adapter_folder) if self.run else self.path
        return copy if self.score is not None and read_best_score(copy) == self.score else self.path

    @property
    def is_loadable_by_mlx_lm(self) -> bool:
        """Whether their settings name a base, and the layers of it that mlx-lm is to adapt."""
        try:
            training_config = self.training_config
        except UsageError:
            return False
        has_layers = (
            training_config.num_layers is not None or training_config.fine_tune_type == "full"
        )
        return bool(training_config.model and has_layers and training_config.saves_for_mlx_lm)

    @functools.cached_property
    def checksum(self) -> str:
        """Of the arrays alone, so the same in each copy. Raises UsageError."""
        with self.checked_file() as file:
            try:
                return hash_arrays([file])
            except ValueError as error:
                raise UsageError(f"{self.file} is damaged: {error}") from error

    @functools.cached_property
    def training_config(self) -> TrainingConfig:
        """The settings of their training, with paths as seen from here. Raises UsageError."""
        if self.start_of is not None:
            return self.start_of.training_config
        if self.is_whole_model:
            record = self.file / TRAINING_CONFIG_FILE
            return _saved_recipe(record) if record.exists() else TrainingConfig.from_values({})
        if self.run is None:
            return relocate_paths(
                _saved_recipe(self.file.with_name(ADAPTER_CONFIG_FILE)), self.file.parent, None
            )
        # The settings at the top of an adapter folder are those of whichever run saved last.
        own = [] if self.kind == "numbered" else [self.file.parent]
        own += [get_best_folder(self.run.path), *list_checkpoints(self.run.path)]
        folder = next((each for each in own if (each / ADAPTER_CONFIG_FILE).exists()), None)
        training_config = _saved_recipe(folder / ADAPTER_CONFIG_FILE) if folder else self.run.recipe
        if self.run.launcher:  # Some trainers save only what it takes to load the file.
            training_config = self.run.recipe.with_changes(
                **training_config.values_with_role(Role.LOADING)
            )
            training_config = training_config.with_changes(
                fine_tune_type=training_config.fine_tune_type or training_config.train_type
            )
        return relocate_paths(
            training_config, self.run.adapter_folder, self.run.environment.get("directory")
        )

    @contextlib.contextmanager
    def checked_file(self) -> Iterator[Path]:
        """Yields the file. Raises UsageError if it no longer holds the weights of this step."""
        self._check_unchanged()
        yield self.copy or self.file
        self._check_unchanged()

    @contextlib.contextmanager
    def as_adapter_folder(self) -> Iterator[Path]:
        """Yield a temporary folder with the weights and their settings, as trainers load them."""
        with tempfile.TemporaryDirectory() as folder, self.checked_file() as file:
            Path(folder, WEIGHTS_FILE).symlink_to(file.resolve())
            Path(folder, ADAPTER_CONFIG_FILE).write_text(
                json.dumps(self.training_config.values_with_role(Role.LOADING))
            )
            yield Path(folder)

    def snapshot(self, copy: Path) -> Self:
        """The same, safe from a run that goes on. Raises UsageError if that came too late."""
        with self.checked_file() as file:
            link_or_copy(file, copy)
        return dataclasses.replace(self, copy=copy)

    def _check_unchanged(self) -> None:
        if self.copy is None and get_file_stamp(self.file) != self.file_stamp:
            raise UsageError(
                f"{self.file} has changed since this command began. If it is still being "
                "trained, name a numbered save, or wait for the end"
            )


_Place = tuple[Weights, Callable[[], bool]]


def iter_weights(run: StoredRun, wanted: Callable[[Weights], bool] = bool) -> Iterator[Weights]:
    """A run's trained weights that are still as it saved them, the most useful first.

    Only those that are `wanted` are read to see that, and each only when it is asked for.
    """
    for weights, is_as_saved in _places(run):
        if weights.step and weights.file_stamp and wanted(weights) and is_as_saved():
            yield weights


def find_result_weights(run: StoredRun) -> Weights | None:
    """Its best weights or, if those were not kept or are the untrained ones, its last."""
    return next(iter_weights(run, lambda each: each.kind != "rolled back"), None)


def find_best_weights(run: StoredRun) -> Weights | None:
    """Those of its best step, wherever they are. None if they were not kept, or are untrained."""
    return find_weights_at_step(run, run.best.step) if run.best else None


def find_weights_at_step(run: StoredRun, step: int) -> Weights | None:
    return next(
        iter_weights(run, lambda each: each.step == step and each.kind != "rolled back"), None
    )


def keep_starting_weights(run: Path, source: Path) -> None:
    """Copy the weights that a training begins from into its run, since it may overwrite them."""
    source = source / WEIGHTS_FILE if source.is_dir() else source
    try:
        with atomic_path(run / STARTING_WEIGHTS_FILE) as draft:
            shutil.copyfile(source, draft)
        deduplicate_file(source, run / STARTING_WEIGHTS_FILE)
    except OSError as error:
        warn(f"cannot keep a copy of {source} in {run}: {error.strerror}")


def find_starting_weights(weights: Weights) -> Weights | None:
    """Find the weights that a training began from. None if it had none, or they are lost."""
    run = weights.run
    named = weights.training_config.resume_adapter_file
    if run and (run.path / STARTING_WEIGHTS_FILE).is_file():
        file = run.path / STARTING_WEIGHTS_FILE
    elif not named:
        return None
    else:
        # With no copy, the named file will do if nothing has been written to it since.
        file = Path(run.environment.get("directory", ".") if run else ".", named)
        file = file if file.is_file() else Path(named)
        began = run.started if run else weights.file.stat().st_mtime
        if not file.is_file() or file.stat().st_mtime >= began:
            return None
    return Weights(file, get_file_stamp(file), step=0, start_of=weights)


def find_nearest_intermediate(run: StoredRun, step: int) -> Weights | None:
    for near in sorted(run.journals.history().saved, key=lambda saved: abs(saved - step)):
        file = run.adapter_folder / format_weights_filename(near)
        if has_checksum(file, run.journals.history().saved[near]):
            return Weights(file, get_file_stamp(file), "numbered", near, run)
    return None


def identify_weights(file: Path) -> Weights:
    """A file of weights, with the run and the step that it is of, if a run of ours made it."""
    seen, real = get_file_stamp(file), file.resolve()
    label = read_best_score(real.parent) if real.name == WEIGHTS_FILE else None

    def is_the_file(each: Weights) -> bool:
        is_its_copy = label is not None and label == read_best_score(each.file.parent)
        return each.file.resolve() == real or (each.kind == "best" and is_its_copy)

    for run in _runs_near(real.parent):
        for weights, is_as_saved in _places(run):
            if is_the_file(weights) and is_as_saved():
                return dataclasses.replace(weights, file=file, file_stamp=seen)
    return Weights.from_foreign_file(file)


def _runs_near(folder: Path) -> list[StoredRun]:
    """Those that may have weights in a folder."""
    parent = folder.parent.parent if folder.parent.name == CHECKPOINTS_DIR else folder.parent
    if (parent / HEADER_FILE).exists():
        with contextlib.suppress(OSError, UsageError):
            return [StoredRun(parent)]
    return list_runs_in_log_dir(folder) or (
        list_runs_in_log_dir(folder.parent) if read_best_score(folder) else []
    )


def _places(run: StoredRun) -> Iterator[_Place]:
    """Where the run has saved weights, each with a test of whether they are still there."""

    def place(
        file: Path, kind: WeightsKind, step: int, test: Callable[..., bool], *given: Any
    ) -> _Place:
        return Weights(file, get_file_stamp(file), kind, step, run), functools.partial(test, *given)

    def is_labelled(folder: Path, step: int) -> bool:
        label = read_best_score(folder)
        return label is not None and label.step == step

    if (best := run.best) and best.path:
        yield place(best.path / WEIGHTS_FILE, "best", best.step, is_labelled, best.path, best.step)
    top = run.adapter_folder / WEIGHTS_FILE
    for claim in read_claims(run.adapter_folder):
        if claim.run == run.id:
            yield place(top, "last", claim.step, has_checksum, top, claim.checksum)
    for folder in reversed(list_checkpoints(run.path)):
        yield place(
            folder / WEIGHTS_FILE,
            "checkpoint",
            int(folder.name),
            is_file_intact,
            folder,
            WEIGHTS_FILE,
        )
    for step, checksum in sorted(run.journals.history().saved.items(), reverse=True):
        file = run.adapter_folder / format_weights_filename(step)
        yield place(file, "numbered", step, has_checksum, file, checksum)
    for folder in list_rolled_back_folders(run.path):
        if label := read_best_score(folder):
            yield place(
                folder / WEIGHTS_FILE, "rolled back", label.step, is_labelled, folder, label.step
            )


def _saved_recipe(path: Path) -> TrainingConfig:
    try:
        return TrainingConfig.from_values(
            msgspec.json.decode(decode_text(path.read_bytes()), type=dict[str, Any])
        )
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
