"""All that we assume of mlx-lm-lora."""
