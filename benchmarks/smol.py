"""A small pretrained model."""

import sys

import mlx.core as mx

from tests.support.processes import run


def download_smollm(folder):
    """Download SmolLM2-135M: as float32 for a CPU, on which MLX is slow in bfloat16."""
    dtype = "float32" if mx.default_device() == mx.cpu else "bfloat16"
    model = ["--hf-path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", dtype]
    run(sys.executable, "-m", "mlx_lm", "convert", *model, "--mlx-path", folder)
