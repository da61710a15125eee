"""One model in memory, and what is measured of it."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import metadata
from typing import Any

import mlx.core as mx

from ..core.digest import digest
from ..core.messages import tell
from ..store.base import what_differs
from ..store.results import Basis
from ..store.weights import Weights
from ..trainers.base_model import identify_base
from ..trainers.mlx_lm.answering import Answering
from ..trainers.mlx_lm.models import Model, loaded
from ..trainers.mlx_lm.scoring import Encoded, Scoring, Tallies, Tally
from .cache import ResultCache
from .measure import Batching


class Candidate:
    """A loaded model under test. `afresh` passes over the cache.

    Attributes:
        other_than_trained: The parts of its base that the adapter was not trained with.
    """

    def __init__(self, name: str, model: Model, adapter: Weights | None, *, afresh: bool) -> None:
        self.name, self.model = name, model
        self.base = identify_base(model.source, model.network)
        self.other_than_trained: list[str] = []
        self._weights = ""
        identity: dict[str, Any] = {"base": self.base.weights, "config": model.config}
        identity["versions"] = [metadata.version(package) for package in ("mlx", "mlx-lm")]
        if adapter is not None:
            model.add_adapter(adapter)
            recipe = adapter.recipe
            layers = [recipe.fine_tune_type, recipe.num_layers, recipe.lora_parameters]
            self._weights = identity["adapter"] = digest([adapter.checksum, layers])
            if adapter.run is not None:
                self.other_than_trained = what_differs(adapter.run.base, self.base)
            if recipe.quantizes_its_base and "quantization" not in model.config:
                self.other_than_trained.append("quantization")
        self._cache = ResultCache(identity)
        if afresh:
            self._cache.results.clear()

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    def basis(self, rows: str | None = None) -> Basis:
        """Of what is measured of it on these rows."""
        base, ends = self.base, sorted(self.tokenizer.eos_token_ids)
        return Basis(
            self._weights,
            digest([base.weights, base.config, base.template, base.tokenizer, ends]),
            rows,
        )

    def tallies(self, rows: Sequence[Encoded], batching: Batching, job: str) -> list[Tallies]:
        scoring = Scoring(self.model.network, rows, batching.max_length, batching.at_once)

        def score(batch: list[Any]) -> list[Any]:
            tallies = scoring.batch(batch).tallies
            mx.clear_cache()
            return [
                [(str(part.nll), *part[1:]) for part in each] for each in tallies
            ]  # JSON has no inf.

        def tally(nll: str, tokens: int, correct: int) -> Tally:
            return Tally(math.inf if math.isnan(float(nll)) else float(nll), tokens, correct)

        found = self.cached_map("tallies", rows, lambda _: batching.size, score, job)
        return [Tallies(tally(*learned), tally(*answer)) for learned, answer in found]

    def answers(
        self,
        prompts: list[list[int]],
        stops: Collection[int],
        max_tokens: int,
        batching: Batching,
        job: str,
    ) -> list[list[int]]:
        answering = Answering(self.model.network, prompts, stops, max_tokens)
        order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))  # for less padding
        how = "answers", max_tokens, sorted(stops)
        found = self.cached_map(
            how,
            [prompts[at] for at in order],
            lambda prompt: batching.prompts_at_once(len(prompt) + max_tokens),
            answering.batch,
            job,
        )
        return [answer for _, answer in sorted(zip(order, found, strict=True))]

    def cached_map(
        self,
        how: Any,
        inputs: Sequence[Any],
        at_once: Callable[[Any], int],
        work: Callable[[list[Any]], list[Any]],
        job: str,
    ) -> list[Any]:
        """Each input's result, from the cache where it has one. Both must fit into JSON."""
        keys = [digest((how, each)) for each in inputs]
        return self._cache.filled(keys, inputs, at_once, work, f"{self.name}: {job} ")


@contextlib.contextmanager
def candidate(
    name: str, model: str, adapter: Weights | None, *, trusted: bool, afresh: bool = False
) -> Iterator[Candidate]:
    """Raises UsageError if mlx-lm cannot load the model or the weights."""
    with loaded(model, trusted=trusted) as in_memory:
        found = Candidate(name, in_memory, adapter, afresh=afresh)
        if adapter and found.other_than_trained:
            parts = " and ".join(found.other_than_trained)
            tell(f"{model} differs in its {parts} from the base that {name} was trained on")
        yield found
