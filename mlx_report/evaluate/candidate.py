"""One model in memory, and what is measured of it."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import mlx.core as mx

from ..core.digest import digest
from ..core.messages import tell
from ..data.examples import Example
from ..loop.progress import ProgressMeter
from ..store.base import what_differs
from ..store.results import Basis
from ..store.weights import Weights
from ..trainers.base_model import identify_base
from ..trainers.mlx_lm.models import Model, loaded
from ..trainers.mlx_lm.scoring import Tally, padded, score_batch
from .cache import ResultCache
from .measure import Batching

_PROMPTS_AT_ONCE = 16
_SECONDS_BETWEEN_LINES = 30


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

    def tallies(self, examples: Sequence[Example], batching: Batching) -> list[Tally]:
        def score(batch: list[Any]) -> list[Any]:
            tallies = score_batch(self.model.network, *padded(batch, batching.max_length)).tallies
            mx.clear_cache()
            return [[each.nll if math.isfinite(each.nll) else None, *each[1:]] for each in tallies]

        inputs = [(each.tokens, each.masked) for each in examples]
        tallies = self.cached_map("loss", inputs, batching.size, score)
        return [Tally(math.inf if nll is None else nll, *counts) for nll, *counts in tallies]

    def answers(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        ends = sorted(self.model.tokenizer.eos_token_ids)
        return self.cached_map(
            "answers",
            [(prompt, max_tokens, ends) for prompt in prompts],
            _PROMPTS_AT_ONCE,
            lambda batch: self.model.answer([prompt for prompt, *_ in batch], max_tokens),
        )

    def cached_map(
        self, job: str, inputs: Sequence[Any], at_once: int, work: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """Each input's result, from the cache where it has one. Both must fit into JSON."""
        keys = [digest((job, each)) for each in inputs]
        wanted = dict(zip(keys, inputs, strict=True))
        left = [key for key in wanted if key not in self._cache.results]
        done, shown_at = len(wanted) - len(left), time.monotonic()
        prefix = f"{self.name}: {job} "
        with ProgressMeter(len(wanted), prefix=prefix, first_step=done, file=sys.stderr) as bar:
            bar.display(done)
            for start in range(0, len(left), at_once):
                batch = left[start : start + at_once]
                results = work([wanted[key] for key in batch])
                self._cache.keep(dict(zip(batch, results, strict=True)))
                bar.advance(done := done + len(batch))
                if time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                    bar.display(done)
                    shown_at = time.monotonic()
        return [self._cache.results[key] for key in keys]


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
