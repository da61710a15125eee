"""From names to trackers."""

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

_BUILT_IN: dict[str, tuple[Callable[[], Tracker], dict[str, str]]] = {  # with the least versions
    "tensorboard": (TensorBoardTracker, {"tensorboardX": "2.6"}),
    "wandb": (WandBTracker, {"wandb": "0.32"}),
    "swanlab": (SwanLabTracker, {"swanlab": "0.10", "pyroaring": "1.0"}),
    "mlflow": (MlflowTracker, {"mlflow": "3.7"}),
    "trackio": (TrackioTracker, {"trackio": "0.47"}),
}


def parse_report_to(report_to: ReportTo) -> list[str | Tracker]:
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


def is_registered(name: str) -> bool:
    """Whether `--report-to` takes it. A tracker that was passed as an object has none."""
    return name in _BUILT_IN or name in _published()


def check_tracker_names(names: Iterable[str], others: Collection[str] = ()) -> None:
    """Refuse a name that is neither a tracker's nor among `others`."""
    for name in names:
        if name not in others and not is_registered(name):
            choices = ", ".join(sorted({*_BUILT_IN, *others, *_published()}))
            raise UsageError(f"unknown tracker {name!r}; choose from {choices}")


def resolve_trackers(report_to: ReportTo) -> dict[str, Tracker]:
    """Trackers by name, after checking every name and package. No SDK is imported."""
    wanted = parse_report_to(report_to)
    check_tracker_names(item for item in wanted if isinstance(item, str))
    trackers: dict[str, Tracker] = {}
    for item in wanted:
        if isinstance(item, str):
            trackers[item] = _create(item)
        else:
            trackers[make_unique_name(type(item).__name__, trackers)] = item
    return trackers


def make_unique_name(name: str, taken: Iterable[str]) -> str:
    while name in taken:
        name += "+"
    return name


def _create(name: str) -> Tracker:
    if name not in _BUILT_IN:
        try:
            published: Tracker = _published()[name].load()()
        except ImportError as error:
            raise MissingPackageError(f"the tracker {name} cannot be imported: {error}") from error
        return published
    factory, packages = _BUILT_IN[name]
    for package, least in packages.items():
        require_package(package, least, f"reporting to {name}")
    return factory()


def _published() -> dict[str, metadata.EntryPoint]:
    return {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
