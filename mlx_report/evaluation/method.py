"""How a model is examined: the flags that `eval`, `ship` and the launcher share."""

import json
from dataclasses import dataclass
from typing import Any, Self

from ..core.messages import UsageError
from ..core.recipe import REWARD_SCORER, Recipe
from .scorers import NAMES, Scorer


@dataclass(frozen=True, kw_only=True)
class Method:
    """With no `scorer`, nothing is generated. With no `max_tokens`, they follow the answers."""

    scorer: str | Scorer | None = None
    max_tokens: int | None = None
    shots: int | None = None
    instruction: str | None = None
    template_options: dict[str, Any] | None = None

    @classmethod
    def of(cls, recipe: Recipe, scorer: str | Scorer | None, max_tokens: int | None = None) -> Self:
        """Raises UsageError for a setting that cannot be used."""
        if (recipe.shots or 0) < 0:
            raise UsageError(f"--shots must be 0 or more, not {recipe.shots}")
        if max_tokens is not None and max_tokens < 1:
            raise UsageError(f"--max-tokens must be above 0, not {max_tokens}")
        if scorer == REWARD_SCORER:
            scorer = Scorer.by_rewards(recipe)
            max_tokens = max_tokens or scorer.max_tokens
        elif isinstance(scorer, str) and scorer not in NAMES:
            scorer = Scorer.in_file(scorer)
        return cls(
            scorer=scorer,
            max_tokens=max_tokens,
            shots=recipe.shots,
            instruction=recipe.instruction,
            template_options=_as_options(recipe.chat_template_config),
        )


def _as_options(config: str | None) -> dict[str, Any] | None:
    if config is None:
        return None
    try:
        options = json.loads(config)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise UsageError(
            "--chat-template-config takes a JSON object, such as '{\"enable_thinking\": false}'"
        )
    return options
