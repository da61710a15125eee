"""What is measured beside a trainer's own validations, and when."""

from ...core.messages import UsageError
from ...core.recipe import Recipe


class Examiner:
    """This one measures nothing."""

    def begin(self) -> None:
        """Before the first step."""

    def measure(self, step: int) -> dict[str, float]:
        """At each of the trainer's validations."""
        return {}

    def wants_the_best(self) -> bool:
        return False

    def end(self, step: int) -> None:
        """Once, with the weights that the verdict will be of."""


def rows_to_take(recipe: Recipe) -> int:
    """As many rows as the trainer validates on. Raises UsageError for none."""
    if not recipe.val_batches:
        raise UsageError("--val-batches is 0")
    return -1 if recipe.val_batches < 0 else recipe.val_batches * recipe.batch_size
