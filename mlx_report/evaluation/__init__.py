"""Evaluating models on held-out data: datasets, models, baselines and scorers."""
