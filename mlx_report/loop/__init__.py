"""Parts for a training loop, each usable without a `Reporter`."""
