"""Finding the model and the data that stored settings name, from wherever we are now."""

import os
from pathlib import Path
from typing import TypeVar

from mlx_report.core.recipe import Recipe
from mlx_report.core.settings import Role

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def found_again(recipe: AnyRecipe, folder: Path, began_in: str | None) -> AnyRecipe:
    """The recipe with its relative paths as seen from here.

    Args:
        folder: Where the adapter folder is now. Its whole project may have moved.
        began_in: The working directory of the training, if it is known.
    """
    folder = folder.resolve()
    was = Path(recipe.adapter_path or Path(recipe.adapter_file).parent)
    moved_with_it = was.parts and folder.parts[-len(was.parts) :] == was.parts != folder.parts
    roots = [folder.parents[len(was.parts) - 1]] if moved_with_it else []
    roots += [Path(began_in)] if began_in else []
    found = {}
    for name, path in recipe.given(Role.PATH).items():
        if isinstance(path, str) and not Path(path).is_absolute():
            root = next((root for root in roots if (root / path).exists()), Path.cwd())
            found[name] = path if root == Path.cwd() else os.path.relpath(root / path)
    return recipe.changed(**found)
