"""Values that were made with a tracker's own SDK, such as `wandb.Image` or `swanlab.Text`.

Such an object cannot be stored, so the journal gets a copy in one of our own media types. The
object itself goes to its tracker, with the parts that a copy lacks, such as masks and boxes.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import PIL.Image

from mlx_report.runs.media.base import Media, Text
from mlx_report.runs.media.histogram import Histogram
from mlx_report.runs.media.images import Image

# The trackers, by the package and the name of a base class of the values that they can log.
_TRACKERS_BY_CLASS = {
    ("wandb", "WBValue"): "wandb",
    ("wandb", "CustomChart"): "wandb",
    ("swanlab", "TransformData"): "swanlab",
    ("pyecharts", "ChartMixin"): "swanlab",  # `swanlab.echarts` has pyecharts's classes.
    ("trackio", "TrackioMedia"): "trackio",
    ("trackio", "Table"): "trackio",
    ("trackio", "Histogram"): "trackio",
    ("trackio", "Markdown"): "trackio",
}


@dataclass(frozen=True, kw_only=True)
class SdkObject:
    """An object of a tracker's SDK, or a list of them.

    Attributes:
        tracker: The name of the tracker that can log `original`.
        copy: What the journal and the other trackers get.
        has_contents: Whether the copy shows the contents. If not, it is the name of the type.
    """

    tracker: str
    original: Any
    copy: Media
    has_contents: bool


def wrap_sdk_object(value: Any) -> SdkObject | None:
    """Wrap an object of a tracker's SDK, or a list of them. Return None for anything else."""
    items = value if isinstance(value, list | tuple) and value else [value]
    tracker = _find_tracker(items[0])
    if tracker is None or any(type(item) is not type(items[0]) for item in items):
        return None
    copy = _copy_items(items)
    return SdkObject(
        tracker=tracker,
        original=list(items) if items is value else value,
        copy=copy or Text(f"<{tracker}.{type(items[0]).__name__}>"),
        has_contents=copy is not None,
    )


def _find_tracker(value: Any) -> str | None:
    """Return the tracker that can log a value, without importing any SDK."""
    for base in type(value).__mro__:
        tracker = _TRACKERS_BY_CLASS.get((base.__module__.partition(".")[0], base.__name__))
        if tracker is not None:
            return tracker
    return None


def _copy_items(items: Any) -> Media | None:
    """Copy one object, or several images as a grid. Return None if there is no way to."""
    copies = [_copy(item) for item in items]
    if len(copies) == 1:
        return copies[0]
    if all(isinstance(copy, Image) for copy in copies):
        return Image(copies)
    return None


def _copy(value: Any) -> Media | None:
    copier = _COPIERS.get((_find_tracker(value), type(value).__name__))
    if copier is None:
        return None
    try:
        return copier(value)
    except (AttributeError, OSError, TypeError, ValueError):  # The original may still be fine.
        return None


def _copy_wandb_table(table: Any) -> Media:
    from mlx_report.runs.media.table import Table  # It imports this module, for its cells.

    return Table(table.data, table.columns)


def _copy_histogram(counts: Any, edges: Any) -> Histogram:
    fields = {"counts": counts, "edges": edges, "non_finite": 0}
    return Histogram.from_journal(fields, None)


_COPIERS: dict[tuple[str | None, str], Callable[[Any], Media]] = {
    ("wandb", "Image"): lambda image: Image(image.image, image._caption),
    ("wandb", "Table"): _copy_wandb_table,
    ("wandb", "Histogram"): lambda bins: _copy_histogram(bins.histogram, bins.bins),
    ("swanlab", "Image"): lambda image: Image(
        PIL.Image.open(io.BytesIO(image.buffer.getvalue())), image.caption
    ),
    ("swanlab", "Text"): lambda text: Text(text.content),
    ("swanlab", "Histogram"): lambda bins: _copy_histogram(bins.values, bins.bins),
}
