"""One model in memory, and what is measured of it."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import mlx.core as mx

from ...core.messages import notify
from ...core.settings import Role
from ...loop.progress import ProgressMeter
from ...protection.weights import fingerprint
from ...store.examples import ExampleLoss
from ...store.weights import Weights
from ...trainers.mlx_lm_models import Model, loaded
from ...trainers.mlx_lm_scoring import Tally, padded, score_batch
from .cache import ResultCache, digest
from .exam import Exam

_PROMPTS_AT_ONCE = 16
_SECONDS_BETWEEN_LINES = 30


class Candidate:
    """A loaded model under test. `fingerprint` is its base's. `afresh` passes over the cache."""

    def __init__(self, name: str, model: Model, adapter: Weights | None, *, afresh: bool) -> None:
        self.name, self.model, self.fingerprint = name, model, fingerprint(model.network)
        self.is_as_trained = True  # False if the adapter is known to be of another base
        identity: dict[str, Any] = {"base": self.fingerprint, "config": model.config}
        identity["versions"] = [mx.__version__, metadata.version("mlx-lm")]  # type: ignore[attr-defined, unused-ignore]
        if adapter is not None:
            model.add_adapter(adapter)
            identity["adapter"] = [adapter.checksum, adapter.recipe.given(Role.LOADS)]
            self.is_as_trained = not adapter.run or adapter.run.model_fingerprint in (
                None,
                self.fingerprint,
            )
        self._cache = ResultCache(identity)
        if afresh:
            self._cache.results.clear()

    def losses(self, exam: Exam) -> list[ExampleLoss]:
        def score(batch: list[Any]) -> list[Any]:
            tallies = score_batch(self.model.network, *padded(batch, exam.max_length)).tallies
            mx.clear_cache()
            return [[each.nll if math.isfinite(each.nll) else None, *each[1:]] for each in tallies]

        inputs = [(each.tokens, each.masked) for each in exam.examples]
        tallies = self.cached_map("loss", inputs, exam.batch_size, score)
        scored = (
            example.scored(
                Tally(math.inf if nll is None else nll, *counts), leaked=example.line in exam.leaked
            )
            for example, (nll, *counts) in zip(exam.examples, tallies, strict=True)
        )
        return sorted(scored, key=lambda each: each.line)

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
        if adapter and not found.is_as_trained:
            notify(f"{adapter.name} was trained on other weights than those of {model}")
        yield found
