"""Settings that mlx-lm takes, and that will not do what was meant."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_report.core.formatting import number
from mlx_report.core.messages import UsageError, describe
from mlx_report.findings.data_report import Problem
from mlx_report.protection.weights import trainable_weights
from mlx_report.store.layout import ADAPTER_CONFIG
from mlx_report.trainers.mlx_lm import stock
from mlx_report.trainers.mlx_lm.settings import LoraRecipe
from mlx_report.trainers.mlx_lm.training import TrainCall

_NEAR_ZERO = 0.01  # of the schedule's highest rate
_RATES_SAMPLED = 200


def refuse_the_untrainable(training: TrainCall, settings: LoraRecipe) -> None:
    """Raises UsageError where mlx-lm would fail at its first step, with a traceback."""
    weights = trainable_weights(training.model)
    if not weights and (keys := _lora_keys(settings)) is not None:
        raise UsageError(_no_such_layers(keys, training))
    if any(mx.issubdtype(array.dtype, mx.integer) for array in weights.values()):
        raise UsageError(
            f"{settings.model} is quantized, and a full fine-tune cannot train quantized weights. "
            "Use --fine-tune-type lora, or a copy from `mlx_lm.convert --dequantize`"
        )


def dead_settings(training: TrainCall, settings: LoraRecipe, step: int) -> list[Problem]:
    """`step` is where a resume starts."""
    weights = trainable_weights(training.model)
    adapted = [f".{name.rpartition('.')[0]}" for name in weights]
    found = dead_schedule(settings, step)
    keys = _lora_keys(settings) or []
    if unmatched := [key for key in keys if not any(name.endswith(f".{key}") for name in adapted)]:
        where = settings.config or "lora_parameters"
        found.append(Problem("setting", where, [], _no_such_layers(unmatched, training)))
    if (earlier := settings.resume_adapter_file) and not step:
        mismatches = _earlier_weights(Path(earlier), weights, settings)
        found += [Problem(kind, earlier, [], what) for kind, what in mismatches]
    return found


def _lora_parameters(settings: LoraRecipe) -> dict[str, Any]:
    return {} if settings.fine_tune_type == "full" else settings.lora_parameters or {}


def _lora_keys(settings: LoraRecipe) -> list[str] | None:
    keys = _lora_parameters(settings).get("keys")
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _no_such_layers(keys: list[str], training: TrainCall) -> str:
    listed, layers = ", ".join(map(repr, keys)), ", ".join(training.adaptable_layers()[:10])
    return f"no layer matches the LoRA keys [{listed}]; some that would are {layers}"


def dead_schedule(settings: LoraRecipe, step: int = 0) -> list[Problem]:
    """Whether the updates from `step` on are made at all, and at a rate worth having."""
    config = settings.lr_schedule
    accumulation = settings.grad_accumulation_steps
    first, last = step // accumulation, settings.iters // accumulation
    if not last and settings.iters > 0:
        what = f"{settings.iters} steps make no update of {accumulation}, so nothing is learned"
        return [Problem("setting", "grad_accumulation_steps", [], what)]
    if not config or last <= first:
        return []
    try:
        schedule, warmup = stock.build_schedule(config), config.get("warmup") or 0
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"lr_schedule cannot be built: {describe(error)}") from error

    def rates(start: int) -> Any:
        updates = np.unique(np.linspace(start, last - 1, _RATES_SAMPLED).astype(int)).tolist()
        return np.array([float(schedule(mx.array(update))) for update in updates])

    if warmup > max(last / 2, first):
        what = f"warm-up takes {warmup:,} optimizer updates, and the whole run has {last:,}"
        return [Problem("warmup", "lr_schedule", [], what)]
    ahead = rates(first)
    if (idle := float(np.mean(ahead <= _NEAR_ZERO * rates(0).max()))) <= 0.5:
        return []
    what = (
        f"the learning rate is near zero for {idle:.0%} of the {last - first:,} updates to come, "
        f"and ends at {number(ahead[-1])}. Lengthen the schedule in its arguments to "
        f"{last - warmup:,} updates"
    )
    return [Problem("setting", "lr_schedule", [], what)]


def _earlier_weights(
    path: Path, weights: dict[str, Any], settings: LoraRecipe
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
        scale = json.loads(path.with_name(ADAPTER_CONFIG).read_bytes())["lora_parameters"]["scale"]
        if scale != lora["scale"]:
            what = f"it was trained with scale {scale}, and lora_parameters has {lora['scale']}"
            yield "setting", what
    if (settings.lr_schedule or {}).get("warmup"):
        yield "setting", "the warm-up starts again, which --resume would spare"
