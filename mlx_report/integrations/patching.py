"""Standing in for part of another package, for a while."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mlx_report.utils.messages import UsageError

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes of a module or an instance, and undo it on the way out."""
    originals = {name: vars(owner).get(name, _ABSENT) for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, original in originals.items():
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def aliases(module: ModuleType, function: object, replacement: object) -> dict[str, object]:
    """For `patched`: every name under which a module has imported a function."""
    return {name: replacement for name, value in vars(module).items() if value is function}


def import_trainer(module: str, requirement: str) -> Any:
    """Raises UsageError, with what to install, if the module is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"cannot import {module} ({error}): pip install {requirement}") from error


class TrainerMismatchError(Exception):
    """A trainer did not do what its adapter assumes. The message says what."""


class LoopEnded(Exception):
    """Leaves a trainer's loop from inside, so that it does not go on to save."""
