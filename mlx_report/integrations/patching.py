"""Import a trainer's modules, and patch their attributes temporarily."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mlx_report.integrations.mlx_lm.compatibility import raise_if_mlx_lm_changed
from mlx_report.utils.messages import UsageError

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Replace attributes of a module, class or instance, and restore them on exit."""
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


def map_aliases(module: ModuleType, function: object, replacement: object) -> dict[str, object]:
    """Map every name that `module` has for `function` to `replacement`, as `patched` takes it."""
    return {name: replacement for name, value in vars(module).items() if value is function}


@contextlib.contextmanager
def patched_everywhere(function: object, replacement: object) -> Iterator[None]:
    """Replace a function in every module that has it under any name, and restore it on exit.

    A module that is imported inside the block gets the replacement, and is restored too.
    """
    _replace_in_modules(function, replacement)
    try:
        yield
    finally:
        _replace_in_modules(replacement, function)


def _replace_in_modules(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            vars(module).update(map_aliases(module, old, new))


def import_trainer(module: str, requirement: str) -> Any:
    """Import a module of an optional package.

    Raises:
        UsageError: The import failed. The message has the pip command that fixes it.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise_if_mlx_lm_changed(error)
        raise UsageError(f"cannot import {module} ({error}): pip install {requirement}") from error


class LoopEnded(Exception):  # noqa: N818 (control flow, not an error)
    """Raised inside a trainer's loop to leave it, so that the trainer skips its final save."""
