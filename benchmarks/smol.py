"""A small pretrained model."""

import sys

from tests.support.processes import run


def download_smollm(folder):
    """Download SmolLM2-135M as float32, since MLX's CPU back end is slow in bfloat16."""
    model = ["--hf-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32"]
    run(sys.executable, "-m", "mlx_lm", "convert", *model, "--mlx-path", folder)
