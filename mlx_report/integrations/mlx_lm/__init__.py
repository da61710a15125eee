"""The mlx-lm integration: its settings, data, models and training loop."""
