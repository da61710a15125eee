"""Which settings are known to be harmless, and so may go on a shared page or a model card."""

import re
from typing import Any

from mlx_report.utils.training_config import Recipe, Role

_WORD = re.compile(r"[\w.+-]{0,100}")


def is_a_word(text: str) -> bool:
    """It has no room for a path, an address or a sentence."""
    return bool(_WORD.fullmatch(text))


def is_public(names: tuple[str, ...], value: Any) -> bool:
    """Numbers are, and the words of the settings that are declared so.

    Args:
        names: The setting's, after those of the sections that it is in.
    """
    if isinstance(value, list):
        return all(is_public(names, item) for item in value)
    if isinstance(value, str):
        declared = Recipe.settings().get(names[0])
        if declared is None or Role.PUBLIC not in declared.roles:
            return False
        return is_a_word(value) and all(name in declared.keys for name in names[1:])
    return not isinstance(value, dict)


def public_part(settings: dict[str, Any], section: tuple[str, ...] = ()) -> dict[str, Any]:
    public = {}
    for name in filter(is_a_word, settings):
        names, value = (*section, name), settings[name]
        if isinstance(value, dict):
            public[name] = public_part(value, names)
        elif is_public(names, value):
            public[name] = value
    return public
