"""Results that are already worked out, so that an interrupted evaluation loses one batch at most.

They are in the user's cache folder: the base model has no run to keep them with, and the weights'
folder is not ours to write in.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..core.config import plain_config
from ..core.digest import digest
from ..core.formatting import counted
from ..core.messages import UsageError, describe, tell
from ..loop.progress import ProgressMeter
from ..store.files import remove
from ..system.memory import is_a_lack_of_memory

_SECONDS_BETWEEN_LINES = 30
_KEPT_SECONDS = 7 * 24 * 3600


class ResultCache:
    """One model's results, by a digest of each input. They last for a week."""

    def __init__(self, identity: dict[str, Any]) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlx-report")
        self._path = cache / f"{digest(plain_config(identity))}.jsonl"
        self.results: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            cache.mkdir(0o700, parents=True, exist_ok=True)
            for path in cache.glob("*.jsonl"):
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    remove(path)
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError):  # A kill may have torn it.
                    self.results |= msgspec.json.decode(line, type=dict[str, Any])

    def keep(self, results: dict[str, Any]) -> None:
        self.results |= results
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(results))

    def discard(self) -> None:
        self.results = {}
        remove(self._path)

    def filled(
        self,
        keys: Sequence[str],
        inputs: Sequence[Any],
        at_once: Callable[[Any], int],
        work: Callable[[list[Any]], list[Any]],
        label: str,
    ) -> list[Any]:
        """Each key's result. Those that are missing are worked out from their inputs, and kept.

        Args:
            at_once: How many inputs as large as a given one a batch may have.

        Raises:
            UsageError: There is not the memory for even one.
        """
        wanted = dict(zip(keys, inputs, strict=True))
        left = [key for key in wanted if key not in self.results]
        if not left:
            return [self.results[key] for key in keys]
        done, shown_at = len(wanted) - len(left), time.monotonic()
        with ProgressMeter(len(wanted), prefix=label, first_step=done, file=sys.stderr) as bar:
            bar.display(done)
            for batch in self._worked_out(left, wanted, at_once, work):
                done += len(batch)
                bar.advance(done)
                if time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                    bar.display(done)
                    shown_at = time.monotonic()
        return [self.results[key] for key in keys]

    def _worked_out(
        self,
        keys: list[str],
        inputs: dict[str, Any],
        at_once: Callable[[Any], int],
        work: Callable[[list[Any]], list[Any]],
    ) -> Iterator[list[str]]:
        """Yields each batch's keys. A lack of memory halves the batches from there on."""
        start, most = 0, len(keys)
        while start < len(keys):
            size = 1
            while size < min(most, len(keys) - start) and size < at_once(
                inputs[keys[start + size]]
            ):
                size += 1
            batch = keys[start : start + size]
            try:
                results = work([inputs[key] for key in batch])
            except (MemoryError, RuntimeError) as error:
                if not is_a_lack_of_memory(describe(error)):
                    raise
                if size == 1:
                    advice = "Close other programs; the same command goes on from here"
                    raise UsageError(
                        f"there is not the memory for even one row. {advice}"
                    ) from error
                most = size // 2
                tell(f"memory ran out, so batches now have {counted(most, 'row')} at most")
                continue
            self.keep(dict(zip(batch, results, strict=True)))
            start += size
            yield batch
