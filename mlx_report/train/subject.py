"""The model in training, as something to be measured."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ..evaluation.measure import Batching
from ..trainers.mlx_lm.answering import Answering
from ..trainers.mlx_lm.scoring import BatchScores, Encoded, Scoring, Tallies
from ..trainers.mlx_lm.training import TrainCall
from ..trainers.network import Network

Item = TypeVar("Item")


class ModelInTraining:
    """Measuring it leaves the training as it was, and needs no other rank."""

    def __init__(self, network: Network, after_batch: Callable[[], None] = lambda: None) -> None:
        self._network, self._after_batch = network, after_batch

    def tallies(self, rows: Sequence[Encoded], batching: Batching, job: str) -> list[Tallies]:
        scoring = Scoring(self._network.model, rows, batching.max_length, batching.at_once)
        tallies: list[Tallies] = []
        with self._network.evaluating():
            for batch in _batches(rows, batching.size):
                tallies += scoring.batch(batch).tallies
                self._after_batch()
        return tallies

    def answers(
        self,
        prompts: list[list[int]],
        stops: Collection[int],
        max_tokens: int,
        batching: Batching,
        job: str,
    ) -> list[list[int]]:
        answering, answers = Answering(self._network.model, prompts, stops, max_tokens), []
        with self._network.evaluating():
            for batch in _batches(prompts, batching.size):
                answers += answering.batch(batch)
                self._after_batch()
        return answers


class ModelInValidation(ModelInTraining):
    """Every rank has to ask for its tallies, with the rows of each batch shortest first.

    Attributes:
        stock_loss: mlx-lm's own, over all ranks, on the rows of the latest `tallies`.
    """

    def __init__(self, call: TrainCall, after_batch: Callable[[], None], *, plainly: bool) -> None:
        super().__init__(call, after_batch)
        self._call, self._plainly, self.stock_loss = call, plainly, math.nan

    def tallies(self, rows: Sequence[Encoded], batching: Batching, job: str) -> list[Tallies]:
        scoring = Scoring(self._network.model, rows, batching.max_length, plainly=self._plainly)
        tallies: list[Tallies] = []

        def score(batch: list[Encoded]) -> BatchScores:
            scores = scoring.batch(batch)
            tallies.extend(scores.tallies)
            self._after_batch()
            return scores

        self.stock_loss = self._call.validate(_batches(rows, batching.size), score)
        return tallies


def _batches(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
