"""A small pretrained model."""

import sys

from tests.support.processes import run


def float32_smol(folder):
    """MLX's CPU back end has no fast path for the model's own bfloat16."""
    model = ["--hf-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32"]
    run(sys.executable, "-m", "mlx_lm", "convert", *model, "--mlx-path", folder)
