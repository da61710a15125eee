"""Check an mlx-lm fine-tune's settings, and convert `--epochs` to steps.

The `check_` functions raise UsageError for settings that mlx-lm could not train with either, if
possible before the model loads. The `find_` functions return warnings about settings that mlx-lm
accepts, but that will not have the intended effect.
"""

import contextlib
import difflib
import json
import math
from collections.abc import Callable, Iterator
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
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig, make_setting_problem
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE
from mlx_report.utils.formatting import format_number
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.ranks import get_world_size
from mlx_report.utils.text_files import TextLines
from mlx_report.utils.training_config import to_flag
from mlx_report.utils.weights import get_trainable_weights

_NEAR_ZERO_FRACTION = 0.01  # of the schedule's highest learning rate
_SCHEDULE_SAMPLES = 200


def check_settings(settings: LoraTrainingConfig) -> None:
    """Raise UsageError for any unusable setting that can be found before the model loads."""
    if not (settings.train or settings.test):
        raise UsageError("pass --train, --test or both")
    if settings.resume and not settings.train:
        raise UsageError("--resume needs --train")
    check_numbers(settings)
    check_paths(settings)
    if mlx_lm_data.is_local(settings.values):
        _check_split_files_exist(settings)
        for split in _list_required_splits(settings):
            rows = islice(TextLines(Path(settings.data, f"{split}.jsonl")), settings.batch_size)
            check_split_size(split, len(list(rows)), settings)
    if settings.train:
        check_sections(settings)


def check_numbers(settings: LoraTrainingConfig) -> None:
    """Raise UsageError if a numeric setting is out of range."""
    values = settings.values

    def require(name: str, condition: object, rule: str) -> None:
        if not condition:
            raise UsageError(f"{to_flag(name)} must be {rule}, not {values[name]}")

    ranks = get_world_size()
    positive = ["batch_size", "max_seq_length", "sample_max_tokens", "sample_rows", "epochs"]
    if settings.train:
        positive.append("grad_accumulation_steps")
    for name in positive:
        require(name, values.get(name) is None or values[name] > 0, "greater than 0")
    if settings.train:
        for name in ("steps_per_report", "save_every"):
            require(name, values[name], "greater than 0")
    require("epochs", math.isfinite(settings.epochs or 0), "finite")
    require("learning_rate", math.isfinite(settings.learning_rate), "finite")
    require("seed", 0 <= (settings.seed or 0) < 2**32, f"from 0 to {2**32 - 1}")
    require("batch_size", settings.batch_size % ranks == 0, f"a multiple of the {ranks} ranks")


def check_paths(settings: LoraTrainingConfig) -> None:
    """Raise UsageError if the model, the data or an adapter to load does not exist."""
    data = settings.data
    _check_path_or_hub_name("--model", settings.model)
    if not settings.hf_dataset:
        _check_path_or_hub_name("--data", data)
    if not mlx_lm_data.is_local(settings.values) and find_spec("datasets") is None:
        raise UsageError(
            f"--data {data} is not on disk, and Hugging Face data needs: pip install datasets"
        )
    adapter_file = settings.resume_adapter_file
    if settings.train and adapter_file and not Path(adapter_file).is_file():
        raise UsageError(f"--resume-adapter-file {adapter_file} is not a file")
    if not settings.train and settings.adapter_path and not Path(settings.adapter_path).is_dir():
        raise UsageError(
            f"--adapter-path {settings.adapter_path} does not exist. To test the base model, pass "
            "--adapter-path ''"
        )


def _check_path_or_hub_name(flag: str, value: str) -> None:
    """Raise UsageError if a value is neither, and warn if it looks like a misspelled folder."""
    if Path(value).exists():
        return
    similar_folder = _find_similar_folder(value)
    hint = f"; did you mean {similar_folder}?" if similar_folder else ""
    if not is_valid_hub_name(value):
        raise UsageError(f"{flag} {value} does not exist{hint}")
    if similar_folder:
        warn(
            f"{flag} {value} is not a local folder, so it is treated as a Hugging Face Hub "
            f"name{hint}"
        )


def _find_similar_folder(name: str) -> Path | None:
    path = Path(name)
    folders = [sibling.name for sibling in path.parent.glob("*") if sibling.is_dir()]
    matches = difflib.get_close_matches(path.name, folders, n=1, cutoff=0.8)
    return path.with_name(matches[0]) if matches else None


def _list_required_splits(settings: LoraTrainingConfig) -> list[str]:
    splits = []
    if settings.train:
        splits.append("train")
    if settings.train and settings.early_stop:
        splits.append("valid")
    if settings.test:
        splits.append("test")
    return splits


def _check_split_files_exist(settings: LoraTrainingConfig) -> None:
    folder = Path(settings.data)
    for split in _list_required_splits(settings):
        if (folder / f"{split}.jsonl").is_file():
            continue
        misnamed = mlx_lm_data.find_misnamed_files(folder).get(split)
        message = f"--data {settings.data} is not a folder with a {split}.jsonl"
        if misnamed and misnamed.file.endswith(".jsonl"):
            raise UsageError(f"{message}. {misnamed.message}")
        if misnamed or folder.is_file():
            raise UsageError(f"{message}. To fix this, {mlx_lm_data.CONVERSION_HINT}")
        raise UsageError(message)


def check_split_size(split: str, examples: int, settings: LoraTrainingConfig) -> None:
    """Raise UsageError if a split that will be used has less than one batch."""
    size = settings.batch_size
    batches = settings.val_batches if split == "valid" else settings.test_batches
    is_used = split == "train" or batches > 0 or batches == -1  # -1 means all batches.
    if is_used and 0 < examples < size:
        raise UsageError(f"the {split} set has {examples} examples, fewer than --batch-size {size}")


def check_sections(settings: LoraTrainingConfig) -> None:
    """Raise UsageError if the YAML section `lr_schedule` or `lora_parameters` is invalid.

    mlx-lm would fail on these only after it has loaded the model.
    """
    import mlx.optimizers

    schedule = settings.values["lr_schedule"]
    required_keys: dict[str, tuple[str, ...]] = {}
    if schedule:
        required_keys["lr_schedule"] = ("name", "arguments")
    if settings.fine_tune_type != "full":
        required_keys["lora_parameters"] = ("rank", "scale", "dropout")
    for section, keys in required_keys.items():
        value = settings.values[section]
        missing = [key for key in keys if not isinstance(value, dict) or key not in value]
        if missing:
            problem = f"{section} lacks {' and '.join(missing)}"
            if "alpha" in str(value):
                problem += "; mlx-lm has no alpha, and its scale is alpha / rank"
            raise UsageError(problem)
    if schedule and not hasattr(mlx.optimizers.schedulers, str(schedule["name"])):
        raise UsageError(f"lr_schedule: MLX has no schedule named {schedule['name']!r}")


def check_trainable(training: TrainCall, settings: LoraTrainingConfig) -> None:
    """Raise UsageError if the LoRA keys match no layer, or the trainable weights are quantized.

    mlx-lm would fail at its first step, with a traceback.
    """
    weights = get_trainable_weights(training.model)
    if not weights:
        keys = _get_lora_keys(settings)
        if keys is not None:
            raise UsageError(_describe_unmatched_keys(keys, training))
    if any(mx.issubdtype(array.dtype, mx.integer) for array in weights.values()):
        raise UsageError(
            f"{settings.model} is quantized, and a full fine-tune cannot train quantized weights. "
            "Use --fine-tune-type lora, or a copy from `mlx_lm.convert --dequantize`"
        )


def find_ineffective_settings(
    training: TrainCall, settings: LoraTrainingConfig, step: int
) -> list[DataProblem]:
    """Return warnings about the schedule, unmatched LoRA keys and `--resume-adapter-file`.

    Args:
        step: The step that a resumed run starts from, or 0.
    """
    weights = get_trainable_weights(training.model)
    layers = [f".{name.rpartition('.')[0]}" for name in weights]
    problems = find_schedule_problems(settings, step)
    keys = _get_lora_keys(settings) or []
    unmatched = [key for key in keys if not any(layer.endswith(f".{key}") for layer in layers)]
    if unmatched:
        message = _describe_unmatched_keys(unmatched, training)
        problems.append(make_setting_problem(settings.config or "lora_parameters", message))
    if settings.resume_adapter_file and not step:
        problems += _find_adapter_mismatches(settings.resume_adapter_file, weights, settings)
    return problems


def _get_lora_parameters(settings: LoraTrainingConfig) -> dict[str, Any]:
    if settings.fine_tune_type == "full":
        return {}
    return settings.lora_parameters or {}


def _get_lora_keys(settings: LoraTrainingConfig) -> list[str] | None:
    """Return the names of the layers that the user chose to adapt, or None for the default."""
    keys = _get_lora_parameters(settings).get("keys")
    if keys is None:
        return None
    return [keys] if isinstance(keys, str) else list(keys)


def _describe_unmatched_keys(keys: list[str], training: TrainCall) -> str:
    quoted_keys = ", ".join(map(repr, keys))
    layers = ", ".join(training.list_adaptable_layers()[:10])
    return f"no layer matches the LoRA keys [{quoted_keys}]; valid keys include {layers}"


def find_schedule_problems(settings: LoraTrainingConfig, step: int = 0) -> list[DataProblem]:
    """Return a warning if the run makes no update, mostly warms up, or has a learning rate near 0.

    Args:
        step: The step that a resumed run starts from. Only the updates after it count.

    Raises:
        UsageError: The schedule cannot be built.
    """
    config = settings.lr_schedule
    accumulation = settings.grad_accumulation_steps
    updates_done = step // accumulation
    total_updates = settings.iters // accumulation
    if not total_updates and settings.iters > 0:
        message = (
            f"{settings.iters} steps are fewer than the {accumulation} accumulation steps of one "
            "optimizer update, so nothing is learned"
        )
        return [make_setting_problem("grad_accumulation_steps", message)]
    if not config or total_updates <= updates_done:
        return []
    try:
        schedule = hooks.build_schedule(config)
        warmup = config.get("warmup") or 0
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"lr_schedule cannot be built: {describe_error(error)}") from error

    if warmup > max(total_updates / 2, updates_done):
        message = (
            f"warm-up takes {warmup:,} optimizer updates, and the whole run has {total_updates:,}"
        )
        return [make_setting_problem("lr_schedule", message, kind="warmup")]
    remaining_rates = _sample_learning_rates(schedule, updates_done, total_updates)
    peak_rate = _sample_learning_rates(schedule, 0, total_updates).max()
    idle_fraction = float(np.mean(remaining_rates <= _NEAR_ZERO_FRACTION * peak_rate))
    if idle_fraction <= 0.5:
        return []
    message = (
        f"the learning rate is near zero for {idle_fraction:.0%} of the "
        f"{total_updates - updates_done:,} remaining updates, and ends at "
        f"{format_number(remaining_rates[-1])}. Lengthen the schedule in its arguments to "
        f"{total_updates - warmup:,} updates"
    )
    return [make_setting_problem("lr_schedule", message)]


def _sample_learning_rates(schedule: Callable[[Any], Any], start: int, stop: int) -> Any:
    """Return an array of the learning rates at evenly spaced updates in `range(start, stop)`."""
    updates = np.unique(np.linspace(start, stop - 1, _SCHEDULE_SAMPLES).astype(int)).tolist()
    return np.array([float(schedule(mx.array(update))) for update in updates])


def _find_adapter_mismatches(
    file: str, weights: dict[str, Any], settings: LoraTrainingConfig
) -> Iterator[DataProblem]:
    """Yield a warning for each way in which the adapter to start from does not fit this run.

    mlx-lm silently loads the arrays whose names match, whatever their shapes.
    """
    path = Path(file)
    saved = mx.load(str(path))  # This is lazy, so only the header is read.
    unused = sorted(saved.keys() - weights.keys())
    if unused:
        message = (
            f"{len(unused):,} of its {len(saved):,} arrays are not trained here, such as "
            f"{unused[0]}. Match its --num-layers, --fine-tune-type and LoRA keys"
        )
        yield make_setting_problem(file, message)
    missing = sorted(weights.keys() - saved.keys())
    if missing:
        message = (
            f"it lacks {len(missing):,} of this run's {len(weights):,} trained arrays, such as "
            f"{missing[0]}, so those layers start untrained"
        )
        yield make_setting_problem(file, message)
    lora = _get_lora_parameters(settings)
    ranks = {min(array.shape[-2:]) for name, array in saved.items() if name.endswith("lora_a")}
    if lora and ranks - {lora["rank"]}:
        message = (
            f"its rank is {min(ranks)}, and lora_parameters has {lora['rank']}, so the new adapter "
            f"would not load. Set rank: {min(ranks)}"
        )
        yield make_setting_problem(file, message, kind="unfit_weights")
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        saved_config = json.loads(path.with_name(ADAPTER_CONFIG_FILE).read_bytes())
        scale = saved_config["lora_parameters"]["scale"]
        if scale != lora["scale"]:
            message = f"it was trained with scale {scale}, and lora_parameters has {lora['scale']}"
            yield make_setting_problem(file, message)
    if (settings.lr_schedule or {}).get("warmup"):
        yield make_setting_problem(file, "the warm-up starts again; use --resume to avoid this")


def convert_epochs_to_iters(settings: LoraTrainingConfig) -> LoraTrainingConfig:
    """Return the settings with `iters` computed from `epochs`, if that is set.

    An epoch counts only full batches, since mlx-lm drops the last partial one.
    """
    if settings.epochs is None:
        return settings
    if mlx_lm_data.is_local(settings.values):
        rows = sum(1 for _ in TextLines(Path(settings.data, "train.jsonl")))
    else:
        rows = len(mlx_lm_data.load_from_hub(settings.to_mlx_lm_args(), None)["train"].rows)
    # Round first, or floating-point error would make 0.1 of 30 batches 4.
    iters = math.ceil(round(settings.epochs * (rows // settings.batch_size), 6))
    return settings.with_changes(iters=iters)
