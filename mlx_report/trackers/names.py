"""Keys as an SDK will accept them."""

import zlib
from collections.abc import Callable


def fingerprinted(name: str, original: str) -> str:
    """Mark a changed name with a hash of the original, so that two originals stay two."""
    return name if name == original else f"{name}-{zlib.crc32(original.encode()):08x}"


class SeriesNames:
    """A stable name for each key and kind of value, since an SDK's series holds only one kind."""

    def __init__(
        self,
        clean: Callable[[str], str],
        on_new: Callable[[str], None] | None = None,
        mark: str = " ({})",
    ) -> None:
        self._clean, self._on_new, self._mark = clean, on_new, mark
        self._names: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def get(self, key: str, kind: str = "number") -> str:
        name = self._names.get((key, kind))
        if name is None:
            name = fingerprinted(self._clean(key), key)
            while name in self._taken:
                name += self._mark.format(kind)
            self._names[key, kind] = name
            self._taken.add(name)
            if self._on_new is not None:
                self._on_new(name)
        return name
