"""Tiny models of today's families, written by Transformers as their makers publish them."""

import json
from pathlib import Path

from tests.support.runtimes import CHECKOUT
from tests.support.tiny import edit_json, make_model

_SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # With the usual 0.02, a wrong weight hardly changes the loss.
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
# llama.cpp takes every sixth layer of Gemma 3 for a full one.
_GEMMA3 = {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 32}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 259,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_LFM2 |= {"tie_word_embeddings": True}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
_MINISTRAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.1}
_MINISTRAL_ROPE |= {"original_max_position_embeddings": 128}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}

# The text model's settings, and those of the vision tower if there is one.
MODELS = {
    "gemma3": (_GEMMA3 | {"tie_word_embeddings": True}, _VISION),
    "gemma3_text": (_GEMMA3 | {"tie_word_embeddings": True}, None),
    "gemma4": (_GEMMA4, _VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "glm": ({}, None),
    "gpt_oss": (_SLIDING | {"num_local_experts": 4, "intermediate_size": 64}, None),
    "granite": ({}, None),
    "lfm2": (_LFM2, None),
    "llama": ({}, None),
    "ministral3": ({"rope_parameters": _MINISTRAL_ROPE}, None),
    "mistral": ({"sliding_window": None}, None),
    "mistral3": ({"model_type": "mistral"}, _VISION),
    "olmo2": ({}, None),
    "phi3": ({"rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 128}, None),
    "qwen2": ({}, None),
    "qwen3": ({}, None),
    "qwen3_5": (_QWEN3_5, _QWEN_VISION),
    "qwen3_5_moe": (_QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _QWEN_VISION),
    "qwen3_moe": (_EXPERTS | {"norm_topk_prob": True}, None),
    "seed_oss": ({}, None),
    "smollm3": ({}, None),
}
# Published configs have these, which mlx-lm reads and Transformers no longer writes.
_PUBLISHED = {
    "gemma3_text": {"rope_theta": 1e6},
    "gemma4": {"global_head_dim": 64},
    "lfm2": {"block_dim": 64, "block_ff_dim": 128},
    "phi3": {"rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 128},
    "qwen3_moe": _EXPERTS,
}


def make_family_model(model_type, folder="model", **changes):
    """Write a random model with the tiny tokenizer, and return its folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    folder = make_model(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["~~"] = 257
    tokenizer["model"]["vocab"]["<|endoftext|>"] = 258  # Qwen's tokenizer class would add it.
    tokenizer["model"]["merges"] = [["~", "~"]]  # llama.cpp needs at least one.
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    text, vision = MODELS[model_type]
    text = json.loads(json.dumps(_SIZES | text | changes))  # Transformers edits nested settings.
    torch.manual_seed(0)
    if vision:
        is_tied = text["tie_word_embeddings"]
        config = AutoConfig.for_model(
            model_type, text_config=text, vision_config=dict(vision), tie_word_embeddings=is_tied
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.rand_like(parameter)
    # Qwen publishes the experts of Qwen3.5 joined, and Transformers would split them.
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe")
    rope = getattr(model.config, "rope_parameters", None) or {}
    published = {"rope_theta": rope.get("rope_theta", 1e4)} | _PUBLISHED.get(model_type, {})
    if vision:
        text_config = json.loads((folder / "config.json").read_text())["text_config"]
        text_config.pop("per_layer_config", None)
        published = {key: text[key] for key in ("vocab_size", "eos_token_id")}
        published["text_config"] = text_config | _PUBLISHED.get(model_type, {})
    edit_json(folder / "config.json", **published)
    if model_type == "gpt_oss":
        _convert_gpt_oss(folder)
    return folder


def _convert_gpt_oss(folder):
    """mlx-lm reads its experts only in the layout of the published MXFP4 files."""
    import mlx.core as mx

    weights = mx.load(str(folder / "model.safetensors"))
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})


def make_converter(folder):
    """Write llama.cpp's converter, set to accept the tiny tokenizer. It knows only real ones."""
    Path(folder).mkdir()
    Path(folder, "convert_hf_to_gguf.py").write_text(f"""
import runpy, sys
if "--help" in sys.argv:
    sys.exit()
sys.path[:0] = [{CHECKOUT!r}, {CHECKOUT!r} + "/gguf-py"]
from conversion.base import TextModel
from conversion.qwen import Qwen3_5TextModel
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()  # An older llama-server cannot read merged tensors.
prepare_metadata = TextModel.prepare_metadata
def with_byte_tokenizer(self, *args, **kwargs):
    self.set_vocab = self._set_vocab_gpt2
    self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    prepare_metadata(self, *args, **kwargs)
TextModel.prepare_metadata = with_byte_tokenizer
runpy.run_path({CHECKOUT!r} + "/convert_hf_to_gguf.py", run_name="__main__")
""")
    return folder
