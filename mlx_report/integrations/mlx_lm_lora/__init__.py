"""The mlx-lm-lora integration: its trainer, data rows and reward functions."""
