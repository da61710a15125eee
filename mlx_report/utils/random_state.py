"""Saving and restoring the global random generators."""

import contextlib
import hashlib
import operator
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


class RandomStates:
    """The global generators of MLX, NumPy, Python and, if it is loaded, torch."""

    def state_dict(self) -> dict[str, Any]:
        import mlx.core as mx

        torch = sys.modules.get("torch")
        return {
            "mlx": mx.random.state[0].tolist(),
            "numpy": np.random.get_state(),
            "python": random.getstate(),
            "torch": None if torch is None else torch.get_rng_state().numpy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import mlx.core as mx

        high, low = state["mlx"]
        mx.random.seed(high << 32 | low)  # MLX's key cannot be assigned, but is this seed.
        np.random.set_state(state["numpy"])
        if state.get("python") is not None:
            random.setstate(state["python"])
        if state.get("torch") is not None and (torch := sys.modules.get("torch")) is not None:
            torch.set_rng_state(torch.from_numpy(state["torch"]))


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Leave the global generators as they were, and so the rest of the training."""
    state = RandomStates().state_dict()
    try:
        yield
    finally:
        RandomStates().load_state_dict(state)


def set_seeds(seed: int, rank: int = 0) -> None:
    """Seed `random`, NumPy, MLX and, if it is loaded, torch.

    Each (seed, rank) pair gets streams of its own. Leave `rank` at 0 wherever ranks must agree:
    when they initialise a model, and under mlx-lm's trainer, which shards one shared shuffle.
    """
    import mlx.core as mx

    # Hashed, because with `seed + rank` one run's rank 1 would repeat the next run's rank 0.
    digest = hashlib.sha256(f"{operator.index(seed)}/{operator.index(rank)}".encode()).digest()
    random.seed(digest)
    np.random.seed(np.frombuffer(digest[:16], "<u4"))
    mx.random.seed(int.from_bytes(digest[16:24], "little"))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(int.from_bytes(digest[24:], "little"))
