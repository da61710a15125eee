"""The model in training, as something to be measured."""

import math
from collections.abc import Callable, Sequence

from ...data.examples import Example
from ...evaluate.measure import Batching
from ...trainers.mlx_lm.scoring import Tally, padded
from ...trainers.mlx_lm.training import TrainCall


class ModelInTraining:
    """Measuring it leaves the training as it was.

    Attributes:
        stock_loss: mlx-lm's own, over all ranks, on the examples of the latest `tallies`.
    """

    def __init__(self, call: TrainCall, after_batch: Callable[[], None] = lambda: None) -> None:
        self._call, self._after_batch = call, after_batch
        self.tokenizer, self.stock_loss = call.tokenizer, math.nan

    def tallies(self, examples: Sequence[Example], batching: Batching) -> list[Tally]:
        """Every rank has to call it. Within each batch, the examples come shortest first."""
        rows, tallies = [(each.tokens, each.masked) for each in examples], list[Tally]()

        def take(of_a_batch: list[Tally]) -> None:
            tallies.extend(of_a_batch)
            self._after_batch()

        starts = range(0, len(rows), batching.size)
        batches = (padded(rows[at : at + batching.size], batching.max_length) for at in starts)
        self.stock_loss = self._call.validate(take, batches)
        return tallies

    def answers(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        return [self._call.generate(prompt, max_tokens) for prompt in prompts]
