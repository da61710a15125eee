"""Helpers for a custom training loop. Each can be used without a `Reporter`."""
