"""Training data, seen as mlx-lm will see it."""
