"""Values that are not numbers. Each is encoded when made, so later changes cannot reach it."""

from typing import Any

from mlx_report.runs.media.audio import Audio
from mlx_report.runs.media.base import Media, Text
from mlx_report.runs.media.histogram import Histogram
from mlx_report.runs.media.images import (
    EncodedImage,
    Image,
    Video,
    convert_visuals,
    is_batch_of_images,
    is_picture,
)
from mlx_report.runs.media.table import Table, is_data_frame
from mlx_report.utils.arrays import to_numpy

__all__ = [
    "Audio",
    "Histogram",
    "Image",
    "Media",
    "EncodedImage",
    "Table",
    "Text",
    "Video",
    "convert_visuals",
]

KINDS: dict[str, type[Media]] = {
    each.kind: each for each in (Text, Histogram, Image, Video, Table, Audio)
}


def as_media(value: Any) -> Media | None:
    """What text, a picture or a data frame plainly stands for."""
    if isinstance(value, str):
        return Text(value)
    if is_data_frame(value):
        return Table(value)
    return Image(value) if is_picture(value) else None


def of_large_array(value: Any) -> Media:
    array = to_numpy(value)
    return Image(array) if is_batch_of_images(array) else Histogram(array)
