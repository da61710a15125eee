"""`mlx_report ship`: export trained weights to a folder, and verify them by reloading."""
