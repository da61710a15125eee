"""Inspect the signatures of third-party functions on every supported version of Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature, even if its annotations cannot be evaluated.

    From Python 3.14 on, a working function may have such annotations.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
