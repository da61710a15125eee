"""A validation's time and MLX's peak memory, against mlx-lm's `evaluate` on the same rows.

The model is small and its vocabulary large, so that the work on the logits counts for the most.
"""

import json
import time

import mlx.core as mx
from mlx.utils import tree_flatten

from benchmarks.measuring import format_spread, ratios
from examples.tiny import make_data, make_model

VOCABULARY = 49152
WIDTH = 256
ROUNDS = 7


def main():
    from mlx_lm.models import llama
    from mlx_lm.tuner.trainer import evaluate

    from mlx_report.integrations.mlx_lm import hooks as stock
    from mlx_report.integrations.mlx_lm.settings import config_from_keywords
    from mlx_report.training.lora.validation import Validator

    folder = make_model("model", WIDTH)
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    weights = llama.Model(llama.ModelArgs.from_dict(config)).parameters()
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(weights)))
    make_data("data")
    settings = config_from_keywords({"model": "model", "data": "data", "num_layers": 2})
    seconds = {"stock": [], "ours": []}
    peaks = {}

    def measure(training):
        ours = Validator(training, settings)
        ways = {
            "stock": lambda: evaluate(training.model, training.val_set, 4, 25),
            "ours": lambda: ours.measure(lambda: None),
        }
        for _ in range(ROUNDS):
            for name, validate in ways.items():
                mx.reset_peak_memory()
                began = time.perf_counter()
                validate()
                seconds[name].append(time.perf_counter() - began)
                peaks[name] = mx.get_peak_memory()

    stock.run(settings.to_mlx_lm_args(), measure, print)
    print(f"mlx-lm: {format_spread(seconds['stock'], 2)} s, {peaks['stock'] / 1e6:.0f} MB")
    print(f"time, ours over mlx-lm: {format_spread(ratios(seconds['ours'], seconds['stock']), 3)}")
    print(f"peak memory, ours over mlx-lm: {peaks['ours'] / peaks['stock']:.3f}")
