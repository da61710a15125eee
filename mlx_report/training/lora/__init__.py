"""The protected fine-tune with mlx-lm."""
