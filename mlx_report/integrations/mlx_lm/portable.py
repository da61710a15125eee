"""Save a fused model in its original layout, for Transformers and llama.cpp's converter."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.integrations.mlx_lm.families import Arrays, find_family, keep_long_rope_factors
from mlx_report.integrations.mlx_lm.fusing import save_settings
from mlx_report.integrations.mlx_lm.models import ModelBundle, utils
from mlx_report.runs.layout import MODEL_CONFIG_FILE
from mlx_report.runs.results import PromptUsage
from mlx_report.utils.files import write_json
from mlx_report.utils.messages import UsageError
from mlx_report.utils.safetensors import read_metadata, read_shapes

# Transformers would fill an audio tower with random weights, since mlx-lm drops it.
_DROPPED_SECTIONS = ("quantization", "quantization_config", "audio_config")


def restore_weights(model: ModelBundle) -> Arrays:
    """Dequantize a fused model in place, and return its weights in their original layout, lazily.

    Raises:
        UsageError: The family is not supported, or the result does not match the original files.
    """
    family = find_family(model.network, model.config)
    model.network = utils.dequantize_model(model.network)
    weights = family.restore(dict(tree_flatten(model.network.parameters())), model.config)
    original_shapes = _read_original_shapes(utils._download(model.source))
    for name, array in weights.items() if original_shapes else ():
        if original_shapes.get(name) != array.shape:
            raise UsageError(
                f"cannot restore the original layout of {model.source}: it has no {name} of shape "
                f"{array.shape}. `ship --fuse` writes a model for MLX"
            )
    return weights


def _read_original_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a model's arrays, or none if it was converted for MLX or quantized."""
    config = json.loads((folder / MODEL_CONFIG_FILE).read_bytes())
    files = list(folder.glob("model*.safetensors"))
    is_quantized = "quantization" in config or "quantization_config" in config
    if is_quantized or any(read_metadata(file).get("format") == "mlx" for file in files):
        return {}
    return {name: shape for file in files for name, shape in read_shapes(file).items()}


def save(model: ModelBundle, folder: Path, *, with_code: bool) -> None:
    """Write a fused model, unquantized. This frees its weights as it goes.

    Raises:
        UsageError: The original layout cannot be restored.
    """
    shards = utils.make_shards(restore_weights(model))
    model.network.update(tree_map(lambda _: mx.array([]), model.network.parameters()))
    total_size = sum(array.nbytes for shard in shards for array in shard.values())
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file_name = f"model{suffix}.safetensors"
        for array in shard.values():
            mx.eval(array)  # One at a time, so that few intermediate arrays exist at once.
        mx.save_safetensors(str(folder / file_name), shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
        shard.clear()
        mx.clear_cache()
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)
    config = keep_long_rope_factors(model.config)
    model.config = {key: value for key, value in config.items() if key not in _DROPPED_SECTIONS}
    save_settings(model, folder, with_code=with_code)


def add_legacy_tokenizer_files(base: str, folder: Path, *, trusted: bool) -> None:
    """Add the tokenizer files and `add_bos_token` setting that llama.cpp's converter reads.

    Transformers no longer saves these, so a fused folder lacks them.
    """
    base_folder = utils._download(base)
    for name in ("tokenizer.model", "added_tokens.json"):
        if (base_folder / name).exists():
            shutil.copyfile(base_folder / name, folder / name)
    tokenizer = load_tokenizer(base, trust_remote_code=trusted)
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    config_path = folder / "tokenizer_config.json"
    write_json(config_path, json.loads(config_path.read_bytes()) | {"add_bos_token": adds_bos})


def pin_chat_template(folder: Path, usage: PromptUsage) -> None:
    """Make a folder's chat template prompt as in training, whatever options a server gives it.

    Ollama 0.30 and later prefer a GGUF's template to the Modelfile's, and turn thinking on.
    """
    file = folder / "chat_template.jinja"
    if usage.is_text:
        file.unlink(missing_ok=True)
    elif usage.template_options and file.exists():
        assignments = "".join(
            f"{{% set {name} = {json.dumps(value)} %}}"
            for name, value in usage.template_options.items()
        )
        file.write_text(assignments + file.read_text("utf-8"), "utf-8")
