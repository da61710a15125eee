"""How good an answer is: by exact match, or by the user's own function."""

import math
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..core.messages import UsageError, describe
from ..core.signatures import signature_of
from ..store.files import checksum

_ARGUMENTS = ("answer", "expected", "prompt", "row")


def _exact_match(answer: str, expected: str) -> bool:
    return answer.strip() == expected.strip()


EXACT_MATCH = "exact match"
BUILT_IN: dict[str, Callable[..., Any]] = {EXACT_MATCH: _exact_match}  # by the name that is shown


@dataclass(frozen=True)
class Scorer:
    """Gives an answer a number. `version` changes with the user's file."""

    name: str
    function: Callable[..., Any]
    version: int = 0

    @classmethod
    def named(cls, target: str) -> Self:
        """One of ours, or `file.py:function`. Raises UsageError."""
        if target in BUILT_IN:
            return cls(target, BUILT_IN[target])
        file, _, name = target.rpartition(":")
        if not file or not (path := Path(file).expanduser()).is_file():
            raise UsageError(f"--scorer takes FILE.py:FUNCTION, and {file or name} is not that")
        sys.path.insert(0, str(path.parent))  # for the files beside it, as in a script
        try:
            function = runpy.run_path(str(path)).get(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"{file} cannot be run: {describe(error)}") from error
        if not callable(function):
            raise UsageError(f"{file} has no function named {name!r}")
        scorer = cls(f"{path.name}:{name}", function, checksum(path))
        try:
            given, named = scorer._arguments(dict.fromkeys(_ARGUMENTS))
            signature_of(function).bind(*given, **named)
        except TypeError as error:
            raise UsageError(
                f"{scorer.name} must take (answer, expected), or any of "
                f"{', '.join(_ARGUMENTS)} by those names"
            ) from error
        return scorer

    def score(self, where: str, **available: Any) -> float:
        """Higher is better. Raises UsageError, which names the row `where` it failed."""
        given, named = self._arguments(available)
        try:
            result = self.function(*given, **named)
        except Exception as error:
            raise UsageError(
                f"{self.name} failed on {where}: {describe(error)}. The answers are kept, so "
                "another try will be quick"
            ) from error
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise UsageError(f"{self.name} gave {result!r:.60} for {where}, which is no number")
        return float(result)

    def _arguments(self, available: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        parameters = signature_of(self.function).parameters
        plain = (p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        needed = {each.name for each in plain if each.default is each.empty}
        if needed and needed <= available.keys():
            return [], {name: available[name] for name in parameters if name in available}
        return [available["answer"], available["expected"]], {}
