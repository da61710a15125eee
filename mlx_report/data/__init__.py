"""Training data as mlx-lm sees it: rows, chat templates, held-out samples, leaks and checks."""
