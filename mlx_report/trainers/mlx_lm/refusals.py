"""Settings that mlx-lm could not train with either, refused before the model loads."""

import difflib
import math
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from mlx_report.core.messages import UsageError, tell
from mlx_report.core.ranks import get_world_size
from mlx_report.core.settings import flag_of
from mlx_report.core.text_files import TextLines
from mlx_report.trainers.base_model import could_be_on_the_hub
from mlx_report.trainers.mlx_lm import data as mlx_lm_data
from mlx_report.trainers.mlx_lm.data_folder import misnamed_files
from mlx_report.trainers.mlx_lm.settings import LoraRecipe


def refuse_the_impossible(settings: LoraRecipe) -> None:
    """Raises UsageError."""
    if not (settings.train or settings.test):
        raise UsageError("give --train, --test or both")
    if settings.resume and not settings.train:
        raise UsageError("--resume needs --train")
    check_numbers(settings)
    check_paths(settings)
    if mlx_lm_data.is_local(settings.values):
        _check_local_data(settings)
        for split in _needed_splits(settings):
            rows = islice(TextLines(Path(settings.data, f"{split}.jsonl")), settings.batch_size)
            check_size(split, len(list(rows)), settings)
    if settings.train:
        check_sections(settings)


def check_numbers(settings: LoraRecipe) -> None:
    """Raises UsageError for one that is out of range."""

    def require(name: str, holds: object, rule: str) -> None:
        if not holds:
            raise UsageError(f"{flag_of(name)} must be {rule}, not {settings.values[name]}")

    values, ranks = settings.values, get_world_size()
    positive = ["batch_size", "max_seq_length", "sample_max_tokens", "sample_rows", "epochs"]
    if settings.train:
        positive.append("grad_accumulation_steps")
    for name in positive:
        require(name, values.get(name) is None or values[name] > 0, "above 0")
    for name in ("steps_per_report", "save_every") if settings.train else ():
        require(name, values[name], "above 0")
    require("epochs", math.isfinite(settings.epochs or 0), "finite")
    require("learning_rate", math.isfinite(settings.learning_rate), "finite")
    require("seed", 0 <= (settings.seed or 0) < 2**32, f"from 0 to {2**32 - 1}")
    require("batch_size", settings.batch_size % ranks == 0, f"a multiple of the {ranks} ranks")


def check_paths(settings: LoraRecipe) -> None:
    """Raises UsageError for a model, data or adapter that is not there."""
    data, named_data = settings.data, settings.hf_dataset
    paths = {"--model": settings.model} | ({} if named_data else {"--data": data})
    for flag, value in paths.items():
        if Path(value).exists():
            continue
        hint = f"; did you mean {near}?" if (near := _folder_named_nearly(value)) else ""
        if not could_be_on_the_hub(value):
            raise UsageError(f"{flag} {value} does not exist{hint}")
        if near:
            tell(f"{flag} {value} is no folder, so it is taken for a name on the Hub{hint}")
    if not mlx_lm_data.is_local(settings.values) and find_spec("datasets") is None:
        raise UsageError(
            f"--data {data} is not on disk, and Hugging Face data needs: pip install datasets"
        )
    earlier = settings.resume_adapter_file
    if settings.train and earlier and not Path(earlier).is_file():
        raise UsageError(f"--resume-adapter-file {earlier} is not a file")
    if not settings.train and settings.adapter_path and not Path(settings.adapter_path).is_dir():
        raise UsageError(
            f"--adapter-path {settings.adapter_path} does not exist; '' tests the base model"
        )


def _folder_named_nearly(name: str) -> Path | None:
    path = Path(name)
    folders = [each.name for each in path.parent.glob("*") if each.is_dir()]
    near = difflib.get_close_matches(path.name, folders, 1, 0.8)
    return path.with_name(near[0]) if near else None


def _needed_splits(settings: LoraRecipe) -> list[str]:
    training = settings.train
    needed = {"train": training, "valid": training and settings.early_stop, "test": settings.test}
    return [split for split, wanted in needed.items() if wanted]


def _check_local_data(settings: LoraRecipe) -> None:
    for split in _needed_splits(settings):
        path = Path(settings.data) / f"{split}.jsonl"
        if not path.is_file():
            near = misnamed_files(Path(settings.data)).get(split)
            missing = f"--data {settings.data} is not a folder with a {split}.jsonl"
            if near and near.file.endswith(".jsonl"):
                raise UsageError(f"{missing}. {near.message}")
            if near or Path(settings.data).is_file():
                raise UsageError(f"{missing}. {mlx_lm_data.CONVERTS}")
            raise UsageError(missing)


def check_size(split: str, examples: int, settings: LoraRecipe) -> None:
    """Raises UsageError if a split that will be used has less than one batch."""
    size = settings.batch_size
    batches = settings.val_batches if split == "valid" else settings.test_batches
    is_used = split == "train" or batches > 0 or batches == -1  # -1 takes all.
    if is_used and 0 < examples < size:
        raise UsageError(f"the {split} set has {examples} examples, fewer than --batch-size {size}")


def check_sections(settings: LoraRecipe) -> None:
    """The YAML-only settings, which mlx-lm would trip over only after loading the model."""
    import mlx.optimizers

    values, schedule = settings.values, settings.values["lr_schedule"]
    needed: dict[str, tuple[str, ...]] = {"lr_schedule": ("name", "arguments")} if schedule else {}
    if settings.fine_tune_type != "full":
        needed["lora_parameters"] = ("rank", "scale", "dropout")
    for section, keys in needed.items():
        value = values[section]
        if lacking := [key for key in keys if not isinstance(value, dict) or key not in value]:
            problem = f"{section} lacks {' and '.join(lacking)}"
            if "alpha" in str(value):
                problem += "; mlx-lm has no alpha, and its scale is alpha / rank"
            raise UsageError(problem)
    if schedule and not hasattr(mlx.optimizers.schedulers, str(schedule["name"])):
        raise UsageError(f"lr_schedule: MLX has no schedule named {schedule['name']!r}")
