"""A short name for a value."""

import hashlib
from typing import Any

import msgspec


def digest(value: Any) -> str:
    """The same in every process, for whatever fits into JSON."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]
