"""The metric that is to choose a training's best weights."""

from collections.abc import Sequence

from mlx_report.core.messages import UsageError
from mlx_report.core.objective import split_of
from mlx_report.core.recipe import Recipe


def check_monitor(recipe: Recipe, keys: Sequence[str]) -> None:
    """Raises UsageError unless `--monitor` is among them. It would keep no best, all night."""
    if recipe.monitor and recipe.monitor not in keys:
        has_validation = any(split_of(key) == "validation" for key in keys)
        why = "" if has_validation else ", which has no validation"
        raise UsageError(
            f"--monitor {recipe.monitor} is not reported by this training{why}. Choose from "
            f"{', '.join(keys)}"
        )
