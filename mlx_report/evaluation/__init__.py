"""`mlx_report eval`: the base model and its adapters, on the same held-out examples."""
