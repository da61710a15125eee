"""A cache of model outputs, so that an interrupted evaluation loses one batch at most.

It is in the user's cache folder, because a base model has no run, and its own folder should not be
changed.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.evaluation.batching import BatchSize, Progress, Work, run_batches
from mlx_report.utils.config import hash_json, to_json_config
from mlx_report.utils.files import remove_path

_MAX_AGE_SECONDS = 7 * 24 * 3600


class ResultCache:
    """One model's results, by a digest of each input. They last for a week."""

    def __init__(self, identity: Any) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlx-report")
        self._path = cache / f"{hash_json(to_json_config({'model': identity}))}.jsonl"
        self.results: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            cache.mkdir(0o700, parents=True, exist_ok=True)
            for path in cache.glob("*.jsonl"):
                if path.stat().st_mtime < time.time() - _MAX_AGE_SECONDS:
                    remove_path(path)
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError):  # A kill can leave half a line.
                    self.results |= msgspec.json.decode(line, type=dict[str, Any])

    def add(self, results: dict[str, Any]) -> None:
        """Add results, and append them to the cache file if it can be written."""
        self.results |= results
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(results))

    def discard(self) -> None:
        """Forget all results, and delete the cache file."""
        self.results = {}
        remove_path(self._path)

    def map(
        self,
        keys: list[str],
        inputs: Sequence[Any],
        batch_size: BatchSize,
        work: Work,
        progress: Progress,
    ) -> list[Any]:
        """Return each key's result. Missing ones are computed from their inputs, and kept."""
        input_of = dict(zip(keys, inputs, strict=True))
        missing = [key for key in input_of if key not in self.results]
        if missing:
            batches = run_batches([input_of[key] for key in missing], batch_size, work)
            unfilled = iter(missing)
            for batch in progress.track(batches, len(input_of), len(input_of) - len(missing)):
                self.add({next(unfilled): result for result in batch})
        return [self.results[key] for key in keys]
