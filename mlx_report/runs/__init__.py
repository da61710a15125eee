"""Runs on disk: where the writing side and the reading side meet."""
