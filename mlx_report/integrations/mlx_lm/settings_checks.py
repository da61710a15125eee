"""`--epochs`, as the number of steps that mlx-lm counts in.

Settings that mlx-lm takes, and that will not do what was meant.

Settings that mlx-lm could not train with either, refused before the model loads.
"""

import contextlib
import difflib
import json
import math
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_report.analysis.findings.data_problems import DataProblem
from mlx_report.integrations.base_model import is_valid_hub_name
from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.data import find_misnamed_files
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE
from mlx_report.utils.formatting import format_number
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.ranks import get_world_size
from mlx_report.utils.text_files import TextLines
from mlx_report.utils.training_config import to_flag
from mlx_report.utils.weights import get_trainable_weights

_NEAR_ZERO = 0.01  # of the schedule's highest rate
_RATES_SAMPLED = 200


def check_settings(settings: LoraTrainingConfig) -> None:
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
            check_split_size(split, len(list(rows)), settings)
    if settings.train:
        check_sections(settings)


def check_numbers(settings: LoraTrainingConfig) -> None:
    """Raises UsageError for one that is out of range."""

    def require(name: str, holds: object, rule: str) -> None:
        if not holds:
            raise UsageError(f"{to_flag(name)} must be {rule}, not {settings.values[name]}")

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


def check_paths(settings: LoraTrainingConfig) -> None:
    """Raises UsageError for a model, data or adapter that is not there."""
    data, named_data = settings.data, settings.hf_dataset
    paths = {"--model": settings.model} | ({} if named_data else {"--data": data})
    for flag, value in paths.items():
        if Path(value).exists():
            continue
        hint = f"; did you mean {near}?" if (near := _folder_named_nearly(value)) else ""
        if not is_valid_hub_name(value):
            raise UsageError(f"{flag} {value} does not exist{hint}")
        if near:
            warn(f"{flag} {value} is no folder, so it is taken for a name on the Hub{hint}")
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


def _needed_splits(settings: LoraTrainingConfig) -> list[str]:
    training = settings.train
    needed = {"train": training, "valid": training and settings.early_stop, "test": settings.test}
    return [split for split, wanted in needed.items() if wanted]


def _check_local_data(settings: LoraTrainingConfig) -> None:
    for split in _needed_splits(settings):
        path = Path(settings.data) / f"{split}.jsonl"
        if not path.is_file():
            near = find_misnamed_files(Path(settings.data)).get(split)
            missing = f"--data {settings.data} is not a folder with a {split}.jsonl"
            if near and near.file.endswith(".jsonl"):
                raise UsageError(f"{missing}. {near.message}")
            if near or Path(settings.data).is_file():
                raise UsageError(f"{missing}. {mlx_lm_data.CONVERTS}")
            raise UsageError(missing)


def check_split_size(split: str, examples: int, settings: LoraTrainingConfig) -> None:
    """Raises UsageError if a split that will be used has less than one batch."""
    size = settings.batch_size
    batches = settings.val_batches if split == "valid" else settings.test_batches
    is_used = split == "train" or batches > 0 or batches == -1  # -1 takes all.
    if is_used and 0 < examples < size:
        raise UsageError(f"the {split} set has {examples} examples, fewer than --batch-size {size}")


def check_sections(settings: LoraTrainingConfig) -> None:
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


def check_trainable(training: TrainCall, settings: LoraTrainingConfig) -> None:
    """Raises UsageError where mlx-lm would fail at its first step, with a traceback."""
    weights = get_trainable_weights(training.model)
    if not weights and (keys := _lora_keys(settings)) is not None:
        raise UsageError(_no_such_layers(keys, training))
    if any(mx.issubdtype(array.dtype, mx.integer) for array in weights.values()):
        raise UsageError(
            f"{settings.model} is quantized, and a full fine-tune cannot train quantized weights. "
            "Use --fine-tune-type lora, or a copy from `mlx_lm.convert --dequantize`"
        )


def find_ineffective_settings(
    training: TrainCall, settings: LoraTrainingConfig, step: int
) -> list[DataProblem]:
    """`step` is where a resume starts."""
    weights = get_trainable_weights(training.model)
    adapted = [f".{name.rpartition('.')[0]}" for name in weights]
    found = find_schedule_problems(settings, step)
    keys = _lora_keys(settings) or []
    if unmatched := [key for key in keys if not any(name.endswith(f".{key}") for name in adapted)]:
        where = settings.config or "lora_parameters"
        found.append(DataProblem("setting", where, [], _no_such_layers(unmatched, training)))
    if (earlier := settings.resume_adapter_file) and not step:
        mismatches = _earlier_weights(Path(earlier), weights, settings)
        found += [DataProblem(kind, earlier, [], what) for kind, what in mismatches]
    return found


def _lora_parameters(settings: LoraTrainingConfig) -> dict[str, Any]:
    return {} if settings.fine_tune_type == "full" else settings.lora_parameters or {}


def _lora_keys(settings: LoraTrainingConfig) -> list[str] | None:
    keys = _lora_parameters(settings).get("keys")
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _no_such_layers(keys: list[str], training: TrainCall) -> str:
    listed, layers = ", ".join(map(repr, keys)), ", ".join(training.adaptable_layers()[:10])
    return f"no layer matches the LoRA keys [{listed}]; some that would are {layers}"


def find_schedule_problems(settings: LoraTrainingConfig, step: int = 0) -> list[DataProblem]:
    """Whether the updates from `step` on are made at all, and at a rate worth having."""
    config = settings.lr_schedule
    accumulation = settings.grad_accumulation_steps
    first, last = step // accumulation, settings.iters // accumulation
    if not last and settings.iters > 0:
        what = f"{settings.iters} steps make no update of {accumulation}, so nothing is learned"
        return [DataProblem("setting", "grad_accumulation_steps", [], what)]
    if not config or last <= first:
        return []
    try:
        schedule, warmup = hooks.build_schedule(config), config.get("warmup") or 0
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"lr_schedule cannot be built: {describe_error(error)}") from error

    def rates(start: int) -> Any:
        updates = np.unique(np.linspace(start, last - 1, _RATES_SAMPLED).astype(int)).tolist()
        return np.array([float(schedule(mx.array(update))) for update in updates])

    if warmup > max(last / 2, first):
        what = f"warm-up takes {warmup:,} optimizer updates, and the whole run has {last:,}"
        return [DataProblem("warmup", "lr_schedule", [], what)]
    ahead = rates(first)
    if (idle := float(np.mean(ahead <= _NEAR_ZERO * rates(0).max()))) <= 0.5:
        return []
    what = (
        f"the learning rate is near zero for {idle:.0%} of the {last - first:,} updates to come, "
        f"and ends at {format_number(ahead[-1])}. Lengthen the schedule in its arguments to "
        f"{last - warmup:,} updates"
    )
    return [DataProblem("setting", "lr_schedule", [], what)]


def _earlier_weights(
    path: Path, weights: dict[str, Any], settings: LoraTrainingConfig
) -> Iterator[tuple[str, str]]:
    """Kinds and words. mlx-lm loads whatever names match, in any shape, and says nothing."""
    saved = mx.load(str(path))  # Lazy, so only the header is read.
    if unused := sorted(saved.keys() - weights.keys()):
        share = f"{len(unused):,} of its {len(saved):,} arrays"
        what = f"{share} are not trained here, such as {unused[0]}"
        yield "setting", f"{what}. Match its --num-layers, --fine-tune-type and LoRA keys"
    if fresh := sorted(weights.keys() - saved.keys()):
        what = f"it lacks {len(fresh):,} of this run's {len(weights):,} trained arrays"
        yield "setting", f"{what}, such as {fresh[0]}, so those layers start afresh"
    lora = _lora_parameters(settings)
    ranks = {min(array.shape[-2:]) for name, array in saved.items() if name.endswith("lora_a")}
    if lora and ranks - {lora["rank"]}:
        what = f"its rank is {min(ranks)}, and lora_parameters has {lora['rank']}"
        yield "unfit_weights", f"{what}, so the new adapter would not load. Set rank: {min(ranks)}"
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        scale = json.loads(path.with_name(ADAPTER_CONFIG_FILE).read_bytes())["lora_parameters"][
            "scale"
        ]
        if scale != lora["scale"]:
            what = f"it was trained with scale {scale}, and lora_parameters has {lora['scale']}"
            yield "setting", what
    if (settings.lr_schedule or {}).get("warmup"):
        yield "setting", "the warm-up starts again, which --resume would spare"


def convert_epochs_to_iters(settings: LoraTrainingConfig) -> LoraTrainingConfig:
    """An epoch is the whole batches of the training set, since mlx-lm drops the last part."""
    if settings.epochs is None:
        return settings
    if mlx_lm_data.is_local(settings.values):
        rows = sum(1 for _ in TextLines(Path(settings.data, "train.jsonl")))
    else:
        rows = len(mlx_lm_data.load_from_hub(settings.to_mlx_lm_args(), None)["train"].rows)
    # Rounded first, or 0.1 of 30 batches would be 4.
    iters = math.ceil(round(settings.epochs * (rows // settings.batch_size), 6))
    return settings.with_changes(iters=iters)
