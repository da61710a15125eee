"""Fine-tuning with mlx-lm, with checkpoints, best weights, validation and reporting."""
