"""`load_weights`, which loads saved weights into one model or several."""

import os
from pathlib import Path
from typing import Any

from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.utils.messages import UsageError
from mlx_report.utils.weights import as_module, get_trainable_weights, load_arrays


def load_weights(model: Any, folder: str | os.PathLike[str]) -> None:
    """Load the best weights, or those of a checkpoint, into a model or several.

    Example:
        load_weights({"g": generator}, reporter.path / "best")

    Args:
        model: An `mlx.nn.Module`, or a dict or list of them, as the `Protector` was given. A dict
            may name only the models that you need.
        folder: The folder of the best weights, or of a checkpoint.

    Raises:
        UsageError: The folder has no weights, or they do not fit. The model is then unchanged.
    """
    from mlx.utils import tree_flatten

    module = as_module(model)
    path = Path(folder) / WEIGHTS_FILE
    if not path.is_file():
        raise UsageError(f"there are no saved weights in {folder}")
    saved = load_arrays(str(path))
    saved_names = ", ".join(sorted({name.partition(".")[0] for name in saved}))
    if isinstance(model, dict) and module is not model:
        saved = {name: saved[name] for name in saved if name.partition(".")[0] in model}
    current = dict(tree_flatten(module.parameters()))
    missing = get_trainable_weights(module).keys() - saved.keys()
    unknown = saved.keys() - current.keys()
    if unknown or not saved:
        raise UsageError(
            f"{path} does not match the model: {min(unknown or current, default='it')} is in only "
            f"one of them. The saved names begin with: {saved_names}"
        )
    for name, array in saved.items():
        if array.shape != current[name].shape:
            raise UsageError(
                f"{name} has shape {array.shape} in {path}, and {current[name].shape} in the model"
            )
    if missing:
        raise UsageError(
            f"{path} has no {min(missing)}. If it was frozen in training, freeze it before loading"
        )
    module.load_weights(list(saved.items()), strict=False)
