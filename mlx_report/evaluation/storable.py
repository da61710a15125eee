"""Results as they may be kept."""

from typing import Any

import msgspec

from ..core.formatting import encodable
from ..store.results import Results
from ..system.secrets import Masker


def storable(results: Results) -> Results:
    """With each of their texts free of secrets, and fit for UTF-8."""
    masker = Masker()

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: masked(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [masked(item) for item in value]
        return masker.text(encodable(value)) if isinstance(value, str) else value

    return msgspec.convert(masked(msgspec.to_builtins(results)), type(results))
