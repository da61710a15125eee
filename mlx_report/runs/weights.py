"""Find a run's weights, and identify the run, step and training config of a weights file."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import msgspec

from mlx_report.runs.best import (
    MonitoredScore,
    get_best_folder,
    list_rolled_back_folders,
    read_best_score,
)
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
from mlx_report.runs.peft_config import PEFT_WEIGHTS_FILE, to_training_settings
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

AnyConfig = TypeVar("AnyConfig", bound=TrainingConfig)
WeightsKind = Literal["best", "last", "checkpoint", "numbered", "rolled back", "other"]


def relocate_paths(config: AnyConfig, folder: Path, training_dir: str | None) -> AnyConfig:
    """Return a training config with its relative paths adjusted to the current directory.

    Args:
        folder: Where the adapter folder is now. Its whole project may have moved.
        training_dir: The working directory of the training, if it is known.
    """
    roots = []
    project_root = _find_project_root(config, folder.resolve())
    if project_root is not None:
        roots.append(project_root)
    if training_dir:
        roots.append(Path(training_dir))
    paths = {}
    for name, path in config.values_with_role(Role.PATH).items():
        if isinstance(path, str) and not Path(path).is_absolute():
            root = next((root for root in roots if (root / path).exists()), Path.cwd())
            paths[name] = path if root == Path.cwd() else os.path.relpath(root / path)
    return config.with_changes(**paths)


def _find_project_root(config: TrainingConfig, folder: Path) -> Path | None:
    """Return the directory from which the config's adapter path leads to `folder`, if any."""
    parts = Path(config.adapter_path or Path(config.adapter_file).parent).parts
    if parts and parts != folder.parts and folder.parts[-len(parts) :] == parts:
        return folder.parents[len(parts) - 1]
    return None


@dataclasses.dataclass(frozen=True)
class Weights:
    """A file of trained weights, or a whole model's folder.

    Attributes:
        file_stamp: The stamp that `file` had before its step was read, to detect later changes.
        kind: How the run saved them. "numbered" is an intermediate checkpoint of the trainer.
        run: The run that made them, if it is known.
        name: What to call them in a table.
        copy: A file with the same bytes, which a live run cannot replace.
        trained_weights: For starting weights, the weights that were trained from them. Both are
            loaded with the same config.
    """

    file: Path
    file_stamp: tuple[int, ...]
    kind: WeightsKind = "other"
    step: int | None = None
    run: StoredRun | None = None
    name: str = ""
    copy: Path | None = None
    trained_weights: "Weights | None" = None

    @classmethod
    def from_foreign_file(cls, file: Path) -> Self:
        """Describe a weights file that no known run has made."""
        return cls(file, get_file_stamp(file), step=parse_weights_step(file))

    def with_name(self, name: str) -> Self:
        """Return a copy with another display name."""
        return dataclasses.replace(self, name=name)

    @property
    def is_whole_model(self) -> bool:
        return self.file.is_dir()

    @property
    def is_peft(self) -> bool:
        return self.file.name == PEFT_WEIGHTS_FILE

    @property
    def path(self) -> Path:
        """The folder to give to a loader, or the file itself if none would find it by name."""
        return self.file.parent if self.file.name == WEIGHTS_FILE or self.is_peft else self.file

    @property
    def score(self) -> MonitoredScore | None:
        """The score that made these the best weights, if they are or were."""
        return read_best_score(self.file.parent) if self.file.name == WEIGHTS_FILE else None

    @property
    def preferred_path(self) -> Path:
        """The path to show to users: the adapter folder's `best` if it is a copy, else `path`."""
        if self.run is None:
            return self.path
        best_copy = get_best_folder(self.run.adapter_folder)
        score = self.score
        if score is not None and read_best_score(best_copy) == score:
            return best_copy
        return self.path

    @property
    def is_loadable_by_mlx_lm(self) -> bool:
        """Whether their config names a base model, and the layers that mlx-lm is to adapt."""
        try:
            config = self.training_config
        except UsageError:
            return False
        has_layers = config.num_layers is not None or config.fine_tune_type == "full"
        return bool(config.model and has_layers and config.saves_for_mlx_lm)

    @functools.cached_property
    def checksum(self) -> str:
        """A hash of the arrays without the metadata, so it is the same for every copy.

        Raises:
            UsageError: The file is damaged or has changed.
        """
        with self.checked_file() as file:
            try:
                return hash_arrays([file])
            except ValueError as error:
                raise UsageError(f"{self.file} is damaged: {error}") from error

    @functools.cached_property
    def training_config(self) -> TrainingConfig:
        """The config that they were trained with, its paths adjusted to the current directory.

        Raises:
            UsageError: The saved config is missing or damaged.
        """
        if self.trained_weights is not None:
            return self.trained_weights.training_config
        if self.is_whole_model:
            return _read_exported_config(self.file)
        if self.is_peft:
            return _read_peft_config(self.file.parent)
        if self.run is None:
            config = _read_config(self.file.with_name(ADAPTER_CONFIG_FILE))
            return relocate_paths(config, self.file.parent, None)
        config = self._read_run_config(self.run)
        if self.run.launcher:  # Some trainers save only what it takes to load the file.
            config = self.run.training_config.with_changes(**config.values_with_role(Role.LOADING))
            config = config.with_changes(fine_tune_type=config.fine_tune_type or config.train_type)
        training_dir = self.run.environment.get("directory")
        return relocate_paths(config, self.run.adapter_folder, training_dir)

    def _read_run_config(self, run: StoredRun) -> TrainingConfig:
        """Read an adapter config that the run saved, or else return the config in its header."""
        folders = [get_best_folder(run.path), *list_checkpoints(run.path)]
        # The config beside an intermediate checkpoint is that of whichever run saved last.
        if self.kind != "numbered":
            folders.insert(0, self.file.parent)
        for folder in folders:
            if (folder / ADAPTER_CONFIG_FILE).exists():
                return _read_config(folder / ADAPTER_CONFIG_FILE)
        return run.training_config

    @contextlib.contextmanager
    def checked_file(self) -> Iterator[Path]:
        """Yield the file to read, and check before and after that it has not been replaced.

        Raises:
            UsageError: The file no longer holds the weights of this step.
        """
        self._check_unchanged()
        yield self.copy or self.file
        self._check_unchanged()

    @contextlib.contextmanager
    def as_adapter_folder(self) -> Iterator[Path]:
        """Yield a temporary folder with the weights and their settings, as trainers load them."""
        with tempfile.TemporaryDirectory() as folder, self.checked_file() as file:
            Path(folder, WEIGHTS_FILE).symlink_to(file.resolve())
            settings = self.training_config.values_with_role(Role.LOADING)
            Path(folder, ADAPTER_CONFIG_FILE).write_text(json.dumps(settings))
            yield Path(folder)

    def snapshot(self, copy: Path) -> Self:
        """Link or copy the file to `copy`, and return weights that a live run cannot replace.

        Raises:
            UsageError: The file has already been replaced.
        """
        with self.checked_file() as file:
            link_or_copy(file, copy)
        return dataclasses.replace(self, copy=copy)

    def _check_unchanged(self) -> None:
        if self.copy is None and get_file_stamp(self.file) != self.file_stamp:
            raise UsageError(
                f"{self.file} has changed since this command started. If it is still being "
                "trained, use an intermediate checkpoint or wait until training ends"
            )


class _Candidate(NamedTuple):
    """Weights that a run once saved, with a check of whether their file still holds them."""

    weights: Weights
    is_unchanged: Callable[[], bool]


def iter_weights(
    run: StoredRun, predicate: Callable[[Weights], bool] | None = None
) -> Iterator[Weights]:
    """Yield a run's trained weights that are still as it saved them, the most useful first.

    The order is best, last, checkpoints, intermediate checkpoints, and rolled-back best weights.

    Args:
        predicate: Selects the weights. Only those are read to verify them, and only on demand.
    """
    for weights, is_unchanged in _iter_candidates(run):
        if not weights.step or not weights.file_stamp:  # They are untrained, or missing.
            continue
        if (predicate is None or predicate(weights)) and is_unchanged():
            yield weights


def find_result_weights(run: StoredRun) -> Weights | None:
    """Return a run's best weights or, if those were not kept or are untrained, its last."""
    return next(iter_weights(run, lambda weights: weights.kind != "rolled back"), None)


def find_best_weights(run: StoredRun) -> Weights | None:
    """Return the weights of a run's best step. None if they were not kept, or are untrained."""
    return find_weights_at_step(run, run.best.step) if run.best else None


def find_weights_at_step(run: StoredRun, step: int) -> Weights | None:
    """Return the weights that a run saved at a step, unless they are gone or were rolled back."""

    def is_at_step(weights: Weights) -> bool:
        return weights.step == step and weights.kind != "rolled back"

    return next(iter_weights(run, is_at_step), None)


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
    file = _find_starting_file(weights)
    if file is None:
        return None
    return Weights(file, get_file_stamp(file), step=0, trained_weights=weights)


def _find_starting_file(weights: Weights) -> Path | None:
    """Return the run's copy of its starting weights, or else the original if it is unchanged."""
    run = weights.run
    resume_file = weights.training_config.resume_adapter_file
    if run and (run.path / STARTING_WEIGHTS_FILE).is_file():
        return run.path / STARTING_WEIGHTS_FILE
    if not resume_file:
        return None
    training_dir = run.environment.get("directory", ".") if run else "."
    file = Path(training_dir, resume_file)
    if not file.is_file():
        file = Path(resume_file)
    started = run.started if run else weights.file.stat().st_mtime
    if not file.is_file() or file.stat().st_mtime >= started:
        return None
    return file


def find_nearest_intermediate(run: StoredRun, step: int) -> Weights | None:
    """Return the run's unchanged intermediate checkpoint that is closest to a step, if any."""
    checksums = run.journals.history().saved
    for saved_step in sorted(checksums, key=lambda other: abs(other - step)):
        file = run.adapter_folder / format_weights_filename(saved_step)
        if has_checksum(file, checksums[saved_step]):
            return Weights(file, get_file_stamp(file), kind="numbered", step=saved_step, run=run)
    return None


def identify_weights(file: Path) -> Weights:
    """Describe a weights file, with the run and the step that made it if they can be found."""
    file_stamp = get_file_stamp(file)
    real_path = file.resolve()
    score = read_best_score(real_path.parent) if real_path.name == WEIGHTS_FILE else None

    def is_same_or_copy(weights: Weights) -> bool:
        has_same_score = score is not None and score == read_best_score(weights.file.parent)
        return weights.file.resolve() == real_path or (weights.kind == "best" and has_same_score)

    for run in _find_nearby_runs(real_path.parent):
        for weights, is_unchanged in _iter_candidates(run):
            if is_same_or_copy(weights) and is_unchanged():
                return dataclasses.replace(weights, file=file, file_stamp=file_stamp)
    return Weights.from_foreign_file(file)


def _find_nearby_runs(folder: Path) -> list[StoredRun]:
    """Return the runs that may have saved weights in a folder."""
    parent = folder.parent.parent if folder.parent.name == CHECKPOINTS_DIR else folder.parent
    if (parent / HEADER_FILE).exists():
        with contextlib.suppress(OSError, UsageError):
            return [StoredRun(parent)]
    runs = list_runs_in_log_dir(folder)
    if not runs and read_best_score(folder):  # It may be an adapter folder's `best`.
        return list_runs_in_log_dir(folder.parent)
    return runs


def _iter_candidates(run: StoredRun) -> Iterator[_Candidate]:
    """Yield every place where a run has saved weights, the most useful first."""

    def make_candidate(
        file: Path, kind: WeightsKind, step: int, is_unchanged: Callable[[], bool]
    ) -> _Candidate:
        weights = Weights(file, get_file_stamp(file), kind=kind, step=step, run=run)
        return _Candidate(weights, is_unchanged)

    best = run.best
    if best and best.path:
        check = functools.partial(_has_best_score_at, best.path, best.step)
        yield make_candidate(best.path / WEIGHTS_FILE, "best", best.step, check)

    last_file = run.adapter_folder / WEIGHTS_FILE
    for claim in read_claims(run.adapter_folder):
        if claim.run == run.id:
            check = functools.partial(has_checksum, last_file, claim.checksum)
            yield make_candidate(last_file, "last", claim.step, check)

    for folder in reversed(list_checkpoints(run.path)):
        check = functools.partial(is_file_intact, folder, WEIGHTS_FILE)
        yield make_candidate(folder / WEIGHTS_FILE, "checkpoint", int(folder.name), check)

    for step, checksum in sorted(run.journals.history().saved.items(), reverse=True):
        file = run.adapter_folder / format_weights_filename(step)
        check = functools.partial(has_checksum, file, checksum)
        yield make_candidate(file, "numbered", step, check)

    for folder in list_rolled_back_folders(run.path):
        score = read_best_score(folder)
        if score is not None:
            check = functools.partial(_has_best_score_at, folder, score.step)
            yield make_candidate(folder / WEIGHTS_FILE, "rolled back", score.step, check)


def _has_best_score_at(folder: Path, step: int) -> bool:
    score = read_best_score(folder)
    return score is not None and score.step == step


def _read_config(path: Path) -> TrainingConfig:
    """Read a training config from a JSON file, or raise UsageError."""
    values = _read_json(path)
    if "base_model_name_or_path" in values:  # as Unsloth names it
        values.setdefault("model", values["base_model_name_or_path"])
    return TrainingConfig.from_values(values)


def _read_exported_config(folder: Path) -> TrainingConfig:
    """Read the settings that `ship` records in a format that has no place for them, if any."""
    path = folder / TRAINING_CONFIG_FILE
    return _read_config(path) if path.exists() else TrainingConfig.from_values({})


def _read_peft_config(folder: Path) -> TrainingConfig:
    path = folder / ADAPTER_CONFIG_FILE
    values = _read_json(path)
    try:
        settings = to_training_settings(values)
    except ValueError as error:
        raise UsageError(f"cannot use {path}: {error}") from error
    return _read_exported_config(folder).with_changes(**settings)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(decode_text(path.read_bytes()), type=dict[str, Any])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
