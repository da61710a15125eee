"""`mlx_report clean`: what can go, and deleting it."""
