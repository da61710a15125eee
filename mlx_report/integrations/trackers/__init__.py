"""Experiment trackers: the `Tracker` protocol, and one implementation for each SDK."""
