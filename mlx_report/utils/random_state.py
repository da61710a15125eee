"""Seed, save and restore the global random generators."""

import contextlib
import hashlib
import operator
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def set_seeds(seed: int, rank: int = 0) -> None:
    """Seed `random`, NumPy, MLX and, if it is loaded, torch.

    Each (seed, rank) pair gets its own random streams. Leave `rank` at 0 wherever ranks must agree:
    when they initialise a model, and under mlx-lm's trainer, which shards one shared shuffle.
    The seed is hashed, so the streams differ from those of `mx.random.seed(seed)`.
    """
    import mlx.core as mx

    # Hashed, because with `seed + rank` one run's rank 1 would repeat the next run's rank 0.
    digest = hashlib.sha256(f"{operator.index(seed)}/{operator.index(rank)}".encode()).digest()
    random.seed(digest)
    np.random.seed(np.frombuffer(digest[:16], "<u4"))
    mx.random.seed(int.from_bytes(digest[16:24], "little"))
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(int.from_bytes(digest[24:], "little"))


class RandomStates:
    """Access to the global generators of MLX, NumPy, Python and, if it is loaded, torch."""

    def state_dict(self) -> dict[str, Any]:
        """Return the current state of each generator."""
        import mlx.core as mx

        torch = sys.modules.get("torch")
        return {
            "mlx": mx.random.state[0].tolist(),
            "numpy": np.random.get_state(),
            "python": random.getstate(),
            "torch": None if torch is None else torch.get_rng_state().numpy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the generators from a result of `state_dict`."""
        import mlx.core as mx

        # MLX's key cannot be assigned, but this seed produces the same key.
        high_bits, low_bits = state["mlx"]
        mx.random.seed(high_bits << 32 | low_bits)
        np.random.set_state(state["numpy"])
        if state.get("python") is not None:
            random.setstate(state["python"])
        torch = sys.modules.get("torch")
        if torch is not None and state.get("torch") is not None:
            torch.set_rng_state(torch.from_numpy(state["torch"]))


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators after the block, so that it does not affect training."""
    state = RandomStates().state_dict()
    try:
        yield
    finally:
        RandomStates().load_state_dict(state)
