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

from mlx_report.runs.best import Score, best_folder, read_label, rolled_back_folders
from mlx_report.runs.checkpoints import checkpoints_of, is_intact
from mlx_report.runs.layout import (
    ADAPTER_CONFIG,
    CHECKPOINTS,
    FUSED_RECIPE,
    HEADER,
    STARTING_WEIGHTS,
    WEIGHTS,
    numbered_name,
    step_in_name,
)
from mlx_report.runs.ownership import read_claims
from mlx_report.runs.run import Run
from mlx_report.runs.search import runs_in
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


def found_again(training_config: AnyRecipe, folder: Path, began_in: str | None) -> AnyRecipe:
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
        seen: The stamp that `file` had before its step was read.
        name: What to call them in a table.
        copy: A file with the same bytes, which a live run cannot replace.
        start_of: The weights whose training began from these, and whose settings load them.
    """

    file: Path
    seen: tuple[int, ...]
    kind: WeightsKind = "other"
    step: int | None = None
    run: Run | None = None
    name: str = ""
    copy: Path | None = None
    start_of: "Weights | None" = None

    @classmethod
    def foreign(cls, file: Path) -> Self:
        """Weights that no run of ours is known to have made."""
        return cls(file, get_file_stamp(file), step=step_in_name(file))

    def named(self, name: str) -> Self:
        return dataclasses.replace(self, name=name)

    @property
    def is_whole_model(self) -> bool:
        return self.file.is_dir()

    @property
    def path(self) -> Path:
        """What mlx-lm would be given, or else the numbered file."""
        return self.file.parent if self.file.name == WEIGHTS else self.file

    @property
    def score(self) -> Score | None:
        """That which made them the best, if they are or were."""
        return read_label(self.file.parent) if self.file.name == WEIGHTS else None

    @property
    def handiest_path(self) -> Path:
        """A run's best weights have a copy at the top of an adapter folder that it owns."""
        copy = best_folder(self.run.adapter_folder) if self.run else self.path
        return copy if self.score is not None and read_label(copy) == self.score else self.path

    @property
    def fits_mlx_lm(self) -> bool:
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
        with self.reading() as file:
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
            record = self.file / FUSED_RECIPE
            return _saved_recipe(record) if record.exists() else TrainingConfig.from_values({})
        if self.run is None:
            return found_again(
                _saved_recipe(self.file.with_name(ADAPTER_CONFIG)), self.file.parent, None
            )
        # The settings at the top of an adapter folder are those of whichever run saved last.
        own = [] if self.kind == "numbered" else [self.file.parent]
        own += [best_folder(self.run.path), *checkpoints_of(self.run.path)]
        folder = next((each for each in own if (each / ADAPTER_CONFIG).exists()), None)
        training_config = _saved_recipe(folder / ADAPTER_CONFIG) if folder else self.run.recipe
        if self.run.launcher:  # Some trainers save only what it takes to load the file.
            training_config = self.run.recipe.with_changes(
                **training_config.values_with_role(Role.LOADING)
            )
            training_config = training_config.with_changes(
                fine_tune_type=training_config.fine_tune_type or training_config.train_type
            )
        return found_again(
            training_config, self.run.adapter_folder, self.run.environment.get("directory")
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        """Yields the file. Raises UsageError if it no longer holds the weights of this step."""
        self._check_unchanged()
        yield self.copy or self.file
        self._check_unchanged()

    @contextlib.contextmanager
    def as_adapter_folder(self) -> Iterator[Path]:
        """Yield a temporary folder with the weights and their settings, as trainers load them."""
        with tempfile.TemporaryDirectory() as folder, self.reading() as file:
            Path(folder, WEIGHTS).symlink_to(file.resolve())
            Path(folder, ADAPTER_CONFIG).write_text(
                json.dumps(self.training_config.values_with_role(Role.LOADING))
            )
            yield Path(folder)

    def held(self, copy: Path) -> Self:
        """The same, safe from a run that goes on. Raises UsageError if that came too late."""
        with self.reading() as file:
            link_or_copy(file, copy)
        return dataclasses.replace(self, copy=copy)

    def _check_unchanged(self) -> None:
        if self.copy is None and get_file_stamp(self.file) != self.seen:
            raise UsageError(
                f"{self.file} has changed since this command began. If it is still being "
                "trained, name a numbered save, or wait for the end"
            )


_Place = tuple[Weights, Callable[[], bool]]


def weights_of(run: Run, wanted: Callable[[Weights], bool] = bool) -> Iterator[Weights]:
    """A run's trained weights that are still as it saved them, the most useful first.

    Only those that are `wanted` are read to see that, and each only when it is asked for.
    """
    for weights, is_as_saved in _places(run):
        if weights.step and weights.seen and wanted(weights) and is_as_saved():
            yield weights


def result_of(run: Run) -> Weights | None:
    """Its best weights or, if those were not kept or are the untrained ones, its last."""
    return next(weights_of(run, lambda each: each.kind != "rolled back"), None)


def best_of(run: Run) -> Weights | None:
    """Those of its best step, wherever they are. None if they were not kept, or are untrained."""
    return weights_at(run, run.best.step) if run.best else None


def weights_at(run: Run, step: int) -> Weights | None:
    return next(
        weights_of(run, lambda each: each.step == step and each.kind != "rolled back"), None
    )


def keep_starting_weights(run: Path, source: Path) -> None:
    """Copy the weights that a training begins from into its run, since it may overwrite them."""
    source = source / WEIGHTS if source.is_dir() else source
    try:
        with atomic_path(run / STARTING_WEIGHTS) as draft:
            shutil.copyfile(source, draft)
        deduplicate_file(source, run / STARTING_WEIGHTS)
    except OSError as error:
        warn(f"cannot keep a copy of {source} in {run}: {error.strerror}")


def starting_weights(weights: Weights) -> Weights | None:
    """Find the weights that a training began from. None if it had none, or they are lost."""
    run = weights.run
    named = weights.training_config.resume_adapter_file
    if run and (run.path / STARTING_WEIGHTS).is_file():
        file = run.path / STARTING_WEIGHTS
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


def nearest_numbered(run: Run, step: int) -> Weights | None:
    for near in sorted(run.journals.history().saved, key=lambda saved: abs(saved - step)):
        file = run.adapter_folder / numbered_name(near)
        if has_checksum(file, run.journals.history().saved[near]):
            return Weights(file, get_file_stamp(file), "numbered", near, run)
    return None


def identify(file: Path) -> Weights:
    """A file of weights, with the run and the step that it is of, if a run of ours made it."""
    seen, real = get_file_stamp(file), file.resolve()
    label = read_label(real.parent) if real.name == WEIGHTS else None

    def is_the_file(each: Weights) -> bool:
        is_its_copy = label is not None and label == read_label(each.file.parent)
        return each.file.resolve() == real or (each.kind == "best" and is_its_copy)

    for run in _runs_near(real.parent):
        for weights, is_as_saved in _places(run):
            if is_the_file(weights) and is_as_saved():
                return dataclasses.replace(weights, file=file, seen=seen)
    return Weights.foreign(file)


def _runs_near(folder: Path) -> list[Run]:
    """Those that may have weights in a folder."""
    parent = folder.parent.parent if folder.parent.name == CHECKPOINTS else folder.parent
    if (parent / HEADER).exists():
        with contextlib.suppress(OSError, UsageError):
            return [Run(parent)]
    return runs_in(folder) or (runs_in(folder.parent) if read_label(folder) else [])


def _places(run: Run) -> Iterator[_Place]:
    """Where the run has saved weights, each with a test of whether they are still there."""

    def place(
        file: Path, kind: WeightsKind, step: int, test: Callable[..., bool], *given: Any
    ) -> _Place:
        return Weights(file, get_file_stamp(file), kind, step, run), functools.partial(test, *given)

    def is_labelled(folder: Path, step: int) -> bool:
        label = read_label(folder)
        return label is not None and label.step == step

    if (best := run.best) and best.path:
        yield place(best.path / WEIGHTS, "best", best.step, is_labelled, best.path, best.step)
    top = run.adapter_folder / WEIGHTS
    for claim in read_claims(run.adapter_folder):
        if claim.run == run.id:
            yield place(top, "last", claim.step, has_checksum, top, claim.checksum)
    for folder in reversed(checkpoints_of(run.path)):
        yield place(folder / WEIGHTS, "checkpoint", int(folder.name), is_intact, folder, WEIGHTS)
    for step, checksum in sorted(run.journals.history().saved.items(), reverse=True):
        file = run.adapter_folder / numbered_name(step)
        yield place(file, "numbered", step, has_checksum, file, checksum)
    for folder in rolled_back_folders(run.path):
        if label := read_label(folder):
            yield place(
                folder / WEIGHTS, "rolled back", label.step, is_labelled, folder, label.step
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
