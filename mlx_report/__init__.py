"""The reporter for fine-tuning with MLX."""

import lazy_loader

__version__ = "0.4.0"

# The names are in `__init__.pyi`. Each loads on first use, so that `--help` is quick and reading
# runs needs no MLX.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
