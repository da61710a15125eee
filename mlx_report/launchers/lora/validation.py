"""One validation, and the samples that go with it."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.media import Text
from ...core.messages import describe, notify
from ...core.ranks import get_rank, get_world_size
from .batches import numpy_untouched
from .insides import Training
from .measures import perplexity

_SAMPLE_TOKENS = 100


class Validation:
    def __init__(self, training: Training, args: argparse.Namespace) -> None:
        self._training, self._args = training, args
        self._prompts: list[str] = (args.sample_prompt or []) if get_rank() == 0 else []

    def measure(self, after_batch: Callable[[], None]) -> dict[str, Any]:
        """Draws from NumPy exactly as mlx-lm's validation does, so training stays the same."""
        began = time.perf_counter()
        done_at: list[float] = []

        def note_batch() -> None:
            done_at.append(time.perf_counter())
            after_batch()

        if self._args.fixed_validation:
            next(self._training.batches(self._training.val_set, loop=False))
            with numpy_untouched():
                np.random.seed(self._args.seed)
                loss = self._training.validate(note_batch)
        else:
            loss = self._training.validate(note_batch)
        report = {
            "val_loss": loss,
            "val_perplexity": perplexity(loss),
            "val_time": time.perf_counter() - began,
        }
        if get_world_size() > 1:
            # Ranks wait for each other in every training step, so only here does a slow one show.
            report["local_batches_per_second"] = len(done_at) / (done_at[-1] - began)
        return report

    def samples(self) -> dict[str, Text]:
        limit = self._args.sample_max_tokens or _SAMPLE_TOKENS
        try:
            return {
                f"samples/{number}": Text(self._training.generate(prompt, limit))
                for number, prompt in enumerate(self._prompts, 1)
            }
        except Exception as error:
            notify(f"cannot generate samples ({describe(error)}); training goes on without them")
            self._prompts = []
            return {}
