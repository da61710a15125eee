"""Create trackers from the names in `report_to`: built-in ones, and those of other packages."""

from collections.abc import Callable, Collection, Iterable
from importlib import metadata

from mlx_report.integrations.trackers.mlflow import MlflowTracker
from mlx_report.integrations.trackers.protocol import Tracker
from mlx_report.integrations.trackers.swanlab import SwanLabTracker
from mlx_report.integrations.trackers.tensorboard import TensorBoardTracker
from mlx_report.integrations.trackers.trackio import TrackioTracker
from mlx_report.integrations.trackers.wandb import WandBTracker
from mlx_report.utils.messages import MissingPackageError, UsageError
from mlx_report.utils.system.environment import require_package

ENTRY_POINT_GROUP = "mlx_report.trackers"
ReportTo = str | Tracker | Iterable[str | Tracker] | None

# Each tracker's class, and the minimum version of each package that it needs.
_BUILT_IN: dict[str, tuple[Callable[[], Tracker], dict[str, str]]] = {
    "tensorboard": (TensorBoardTracker, {"tensorboardX": "2.6"}),
    "wandb": (WandBTracker, {"wandb": "0.32"}),
    "swanlab": (SwanLabTracker, {"swanlab": "0.10", "pyroaring": "1.0"}),
    "mlflow": (MlflowTracker, {"mlflow": "3.7"}),
    "trackio": (TrackioTracker, {"trackio": "0.47"}),
}


def parse_report_to(report_to: ReportTo) -> list[str | Tracker]:
    """Return the lower-case names and the tracker objects in `report_to`, in order and once each.

    Raises:
        TypeError: An item is neither a string nor a tracker.
    """
    if report_to is None:
        return []
    items: Iterable[object] = [report_to]
    if isinstance(report_to, Iterable) and not isinstance(report_to, str | Tracker):
        items = report_to
    unique: dict[str | int, str | Tracker] = {}
    for item in items:
        if isinstance(item, str):
            names = item.lower().replace(",", " ").split()
            unique.update({name: name for name in names if name != "none"})
        elif isinstance(item, Tracker) and not isinstance(item, type):
            unique[id(item)] = item
        else:
            raise TypeError(
                "report_to takes names, or objects with start, write, flush and finish; "
                f"not {item!r}"
            )
    return list(unique.values())


def is_registered(name: str) -> bool:
    """Return whether `--report-to` accepts this name. A tracker passed as an object has none."""
    return name in _BUILT_IN or name in _find_entry_points()


def check_tracker_names(names: Iterable[str], others: Collection[str] = ()) -> None:
    """Raise UsageError for a name that is neither a registered tracker nor in `others`."""
    for name in names:
        if name not in others and not is_registered(name):
            choices = ", ".join(sorted({*_BUILT_IN, *others, *_find_entry_points()}))
            raise UsageError(f"unknown tracker {name!r}; choose from {choices}")


def resolve_trackers(report_to: ReportTo) -> dict[str, Tracker]:
    """Return the trackers by name, after checking every name and package. No SDK is imported."""
    items = parse_report_to(report_to)
    check_tracker_names(item for item in items if isinstance(item, str))
    trackers: dict[str, Tracker] = {}
    for item in items:
        if isinstance(item, str):
            trackers[item] = _create_tracker(item)
        else:
            trackers[make_unique_name(type(item).__name__, trackers)] = item
    return trackers


def make_unique_name(name: str, taken: Iterable[str]) -> str:
    """Append "+" to a name until it is not in `taken`."""
    while name in taken:
        name += "+"
    return name


def _create_tracker(name: str) -> Tracker:
    """Create the tracker with this name, or raise MissingPackageError if it lacks a package."""
    if name not in _BUILT_IN:
        try:
            tracker: Tracker = _find_entry_points()[name].load()()
        except ImportError as error:
            raise MissingPackageError(f"the tracker {name} cannot be imported: {error}") from error
        return tracker
    factory, packages = _BUILT_IN[name]
    for package, min_version in packages.items():
        require_package(package, min_version, f"reporting to {name}")
    return factory()


def _find_entry_points() -> dict[str, metadata.EntryPoint]:
    """Return the entry points of the trackers that other packages provide, by lower-case name."""
    return {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
