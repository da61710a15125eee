"""`mlx_report ship`: a folder to hand on, which has been reloaded and scored."""
