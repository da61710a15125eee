"""All that knows the insides of mlx-lm, mlx-vlm and mlx-lm-lora."""
