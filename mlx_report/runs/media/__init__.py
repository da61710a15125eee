"""Logged values that are not numbers: text, histograms, images, videos, audio and tables.

Each is encoded when it is created, so later changes to its source cannot affect it.
"""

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
    is_image_object,
)
from mlx_report.runs.media.table import Table, is_data_frame
from mlx_report.utils.arrays import to_numpy

__all__ = [
    "Audio",
    "EncodedImage",
    "Histogram",
    "Image",
    "Media",
    "Table",
    "Text",
    "Video",
    "convert_visuals",
]

MEDIA_CLASSES: dict[str, type[Media]] = {
    media_class.kind: media_class for media_class in (Text, Histogram, Image, Video, Table, Audio)
}


def infer_media(value: Any) -> Media | None:
    """Wrap a string, a data frame, a Pillow image or a figure. Return None for anything else."""
    if isinstance(value, str):
        return Text(value)
    if is_data_frame(value):
        return Table(value)
    if is_image_object(value):
        return Image(value)
    return None


def convert_large_array(value: Any) -> Media:
    """Return a grid of images if an array looks like a batch of them, or else a histogram."""
    array = to_numpy(value)
    return Image(array) if is_batch_of_images(array) else Histogram(array)
