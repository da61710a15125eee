"""From names to trackers."""

import sys
from collections.abc import Callable, Iterable
from importlib import metadata, util

from ..core.messages import UsageError
from .protocol import Tracker
from .swanlab import SwanLabTracker
from .tensorboard import TensorBoardTracker
from .wandb import WandBTracker

ENTRY_POINT_GROUP = "mlx_report.trackers"
ReportTo = str | Tracker | Iterable[str | Tracker] | None

_BUILT_IN: dict[str, tuple[Callable[[], Tracker], str]] = {
    "tensorboard": (TensorBoardTracker, "tensorboardX"),
    "wandb": (WandBTracker, "wandb"),
    "swanlab": (SwanLabTracker, "swanlab"),
}


def split_names(report_to: ReportTo) -> list[str | Tracker]:
    """Names in lower case and trackers as given, each once, in order."""
    if report_to is None:
        return []
    wanted: dict[str | int, str | Tracker] = {}
    alone = isinstance(report_to, str | Tracker) or not isinstance(report_to, Iterable)
    for item in [report_to] if alone else report_to:  # type: ignore[union-attr]
        if isinstance(item, str):
            names = item.lower().replace(",", " ").split()
            wanted.update({name: name for name in names if name != "none"})
        elif isinstance(item, Tracker) and not isinstance(item, type):
            wanted[id(item)] = item
        else:
            raise TypeError(
                "report_to takes names, or objects with start, write, flush and finish; "
                f"not {item!r}"
            )
    return list(wanted.values())


def check_names(names: Iterable[str], others: Iterable[str] = ()) -> None:
    """Refuse a name that is neither a tracker's nor among `others`."""
    known = [*_BUILT_IN, *others]
    for name in names:
        if name not in known and name not in _published():
            choices = ", ".join(sorted({*known, *_published()}))
            raise UsageError(f"unknown tracker {name!r}; choose from {choices}")


def resolve(report_to: ReportTo) -> dict[str, Tracker]:
    """Trackers by name, after checking every name and package. No SDK is imported."""
    wanted = split_names(report_to)
    check_names(item for item in wanted if isinstance(item, str))
    trackers: dict[str, Tracker] = {}
    for item in wanted:
        if isinstance(item, str):
            trackers[item] = _create(item)
        else:
            trackers[free_name(type(item).__name__, trackers)] = item
    return trackers


def free_name(name: str, taken: Iterable[str]) -> str:
    while name in taken:
        name += "+"
    return name


def _create(name: str) -> Tracker:
    if name not in _BUILT_IN:
        published: Tracker = _published()[name].load()()
        return published
    factory, package = _BUILT_IN[name]
    if sys.modules.get(package) is None and not _is_installed(package):
        raise ImportError(
            f"reporting to {name} needs the {package} package: pip install {package}", name=package
        )
    return factory()


def _is_installed(package: str) -> bool:
    spec = util.find_spec(package)
    # W&B leaves a folder named `wandb`, which Python would take for a namespace package.
    return spec is not None and spec.origin is not None


def _published() -> dict[str, metadata.EntryPoint]:
    return {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
