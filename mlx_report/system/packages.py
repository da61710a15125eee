"""Optional packages, checked without the cost of importing them."""

import contextlib
import re
import sys
from importlib import metadata, util

from mlx_report.core.messages import MissingPackage


def require(package: str, least: str, purpose: str) -> None:
    """Raises MissingPackage, with the command that helps, if it is absent or older than `least`."""
    if sys.modules.get(package) is None and not _is_installed(package):
        raise MissingPackage(
            f"{purpose} needs the {package} package: pip install {package}", name=package
        )
    with contextlib.suppress(metadata.PackageNotFoundError):
        if _numbers(found := metadata.version(package)) < _numbers(least):
            raise MissingPackage(
                f"{purpose} needs {package} {least} or newer, and this is {found}: "
                f"pip install --upgrade {package}",
                name=package,
            )


def _is_installed(package: str) -> bool:
    spec = util.find_spec(package)
    # W&B leaves a folder named `wandb`, which Python would take for a namespace package.
    return spec is not None and spec.origin is not None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
