"""All that we assume of mlx-vlm."""
