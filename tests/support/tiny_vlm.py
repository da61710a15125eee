"""A tiny Qwen2-VL, and pictures of colours for it to name."""

import json
import shutil

import mlx.core as mx
import numpy as np
import PIL.Image
from mlx.utils import tree_flatten
from tokenizers import Tokenizer

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
MARKERS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '\n' if m.role == 'user' else eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_vlm(folder, text_model):
    from mlx_vlm.models import qwen2_vl

    shutil.copytree(text_model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(MARKERS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "qwen2_vl",
        "vocab_size": tokenizer.get_vocab_size(),
        "num_key_value_heads": 2,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": vision,
        **{name: tokenizer.token_to_id(marker) for name, marker in MARKERS.items()},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 784, "max_pixels": 784}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    mx.random.seed(0)
    settings = qwen2_vl.ModelConfig.from_dict(dict(config))
    settings.text_config = qwen2_vl.TextConfig.from_dict(config)
    settings.vision_config = qwen2_vl.VisionConfig.from_dict(vision)
    model = qwen2_vl.Model(settings)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return folder


def make_pictures(folder, train=12, valid=4, is_shuffled=False):
    folder.mkdir()
    noise = np.random.default_rng(0)
    for split, count in {"train": train, "valid": valid}.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                name = list(COLOURS)[number % 3]
                path = folder / f"{split}-{number}.png"
                pixels = noise.uniform(0.5, 1, (28, 28, 3)) * COLOURS[name]
                PIL.Image.fromarray(pixels.astype(np.uint8)).save(path)
                name = str(noise.choice(list(COLOURS))) if is_shuffled else name
                chat = [
                    {"role": "user", "content": "Colour?"},
                    {"role": "assistant", "content": name},
                ]
                print(json.dumps({"images": [str(path)], "messages": chat}), file=file)
    return folder
