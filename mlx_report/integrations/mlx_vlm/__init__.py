"""The mlx-vlm integration: running its trainer, and evaluating its models."""
