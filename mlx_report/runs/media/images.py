"""Images and videos, from arrays, files, Pillow images or matplotlib figures."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from mlx_report.runs.media.base import EncodedMedia, Media, add_caption
from mlx_report.utils.arrays import to_numpy
from mlx_report.utils.formatting import to_data_url

_GRID_GAP = 2  # pixels
_THUMBNAIL_SIZE = (128, 128)
_MIN_SIDE = 8  # pixels, for a plain array to be recognized as a batch of images
_CHANNEL_COUNTS = (3, 1, 4)  # the most common first
_RANGE_SLACK = 0.05  # A decoder's output overshoots its range a little.


class EncodedImage(EncodedMedia):
    """An encoded image file: `data` holds its bytes, and `size` its width and height."""

    def open(self) -> PIL.Image.Image:
        """Decode it as a Pillow image."""
        return PIL.Image.open(io.BytesIO(self.data))

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, in pixels."""
        return self.open().size

    def _repr_html_(self) -> str:
        source = to_data_url(self.data, f"image/{self.suffix}")
        style = "min-width: 8em; max-width: 100%; image-rendering: pixelated"
        return add_caption(f'<img src="{source}" alt="" style="{style}">', self.caption)


class Image(EncodedImage):
    """A PNG, from a file, a Pillow image, a matplotlib figure or an array (HW, HWC or CHW).

    An array has floats or bytes. A batch of arrays, or a list of Pillow images, becomes a grid.
    """

    kind = "image"
    suffix = "png"

    def __init__(self, data: Any, caption: str | None = None) -> None:
        self._set_contents(_encode_image(_make_grid(_to_frames(data)), "PNG"), caption)


class Video(EncodedImage):
    """A GIF, from an array of frames (THW, THWC or TCHW; floats or bytes)."""

    kind = "video"
    suffix = "gif"

    def __init__(self, data: Any, fps: float = 4, caption: str | None = None) -> None:
        if not 0.01 <= fps <= 100:  # A GIF counts time in hundredths of a second, in 16 bits.
            raise ValueError(f"fps must be from 0.01 to 100, not {fps}")
        pixels = to_numpy(data)
        if pixels.ndim not in (3, 4):
            raise ValueError(f"a video has 3 or 4 dimensions, not shape {pixels.shape}")
        first, *rest = _array_to_frames(pixels)
        gif = _encode_image(
            first, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0
        )
        self._set_contents(gif, caption)


def convert_visuals(name: str, data: Any, fps: float) -> dict[str, Media]:
    """Convert an image, a batch of images or a 5-D batch of videos to media, by key.

    A batch of images becomes one grid. Several videos get the keys `name/0`, `name/1` and so on.
    """
    if is_image_object(data) or (
        isinstance(data, list | tuple) and any(map(is_image_object, data))
    ):
        return {name: Image(data)}
    pixels = to_numpy(data)
    if pixels.ndim in (2, 3, 4):
        return {name: Image(data)}
    if pixels.ndim != 5:
        raise ValueError(
            f"{name!r} has shape {pixels.shape}; images have 2 to 4 dimensions, and videos 5"
        )
    if len(pixels) == 1:
        return {name: Video(pixels[0], fps)}
    return {f"{name}/{index}": Video(clip, fps) for index, clip in enumerate(pixels)}


def render_thumbnail(image: Image) -> str:
    """Return the HTML of a small copy of an image, for a table's cell."""
    try:
        thumbnail = image.open()
        thumbnail.thumbnail(_THUMBNAIL_SIZE)
        source = to_data_url(_encode_image(thumbnail, "WEBP"), "image/webp")
    except (OSError, SyntaxError):  # Pillow raises both for a damaged file.
        return "Its file is damaged."
    return add_caption(f'<img src="{source}" alt="">', image.caption)


def is_image_object(value: Any) -> bool:
    """Return whether a value is a Pillow image, or a matplotlib figure or its axes."""
    figure = getattr(value, "figure", None)
    return isinstance(value, PIL.Image.Image) or hasattr(figure, "savefig")


def is_batch_of_images(pixels: NDArray[Any]) -> bool:
    """Return whether a 4-D array has the shape and the value range of a batch of images.

    A convolution's weights have four dimensions too, but small kernels and negative values.
    """
    if pixels.ndim != 4 or not pixels.size:
        return False
    _, first, middle, last = pixels.shape
    has_channels_first = first in _CHANNEL_COUNTS and min(middle, last) >= _MIN_SIDE
    has_channels_last = last in _CHANNEL_COUNTS and min(first, middle) >= _MIN_SIDE
    if not has_channels_first and not has_channels_last:
        return False
    return pixels.dtype == np.uint8 or bool(0 <= pixels.min() <= pixels.max() <= 1)


def _to_frames(data: Any) -> list[PIL.Image.Image]:
    """Convert anything that `Image` accepts to a list of Pillow images."""
    if isinstance(data, Image):
        return [data.open()]
    if isinstance(data, list | tuple) and any(map(_is_whole_image, data)):
        return [frame for item in data for frame in _to_frames(item)]
    data = _load_file_or_figure(data)
    if isinstance(data, PIL.Image.Image):
        if data.mode in ("L", "RGB", "RGBA"):
            return [data]
        if not data.mode.startswith(("I", "F")):  # Those have one wide channel, to be scaled.
            return [data.convert("RGBA")]
    pixels = to_numpy(data)
    if pixels.ndim not in (2, 3, 4):
        raise ValueError(f"an image has 2 or 3 dimensions and a batch 4, not shape {pixels.shape}")
    has_channels = pixels.shape[0] in _CHANNEL_COUNTS or pixels.shape[-1] in _CHANNEL_COUNTS
    is_single_image = pixels.ndim == 2 or (pixels.ndim == 3 and has_channels)
    return _array_to_frames(pixels[None] if is_single_image else pixels)


def _is_whole_image(item: Any) -> bool:
    """Return whether an item of a list is an image itself, and not a row of pixels."""
    return isinstance(item, Image) or is_image_object(item) or getattr(item, "ndim", 0) > 1


def _load_file_or_figure(data: Any) -> Any:
    """Convert a path or a matplotlib figure to a Pillow image. Return anything else unchanged."""
    if isinstance(data, str | os.PathLike):
        return PIL.Image.open(io.BytesIO(Path(data).read_bytes()))
    if is_image_object(data) and not isinstance(data, PIL.Image.Image):
        buffer = io.BytesIO()
        data.figure.savefig(buffer, format="png")
        return PIL.Image.open(buffer)
    return data


def _make_grid(frames: list[PIL.Image.Image]) -> PIL.Image.Image:
    """Tile images into a roughly square grid."""
    if len(frames) == 1:
        return frames[0]
    columns = math.ceil(math.sqrt(len(frames)))
    rows = math.ceil(len(frames) / columns)
    cell_width = max(frame.width for frame in frames) + _GRID_GAP
    cell_height = max(frame.height for frame in frames) + _GRID_GAP
    grid = PIL.Image.new("RGBA", (columns * cell_width - _GRID_GAP, rows * cell_height - _GRID_GAP))
    for index, frame in enumerate(frames):
        row, column = divmod(index, columns)
        grid.paste(frame, (column * cell_width, row * cell_height))
    return grid


def _array_to_frames(pixels: NDArray[Any]) -> list[PIL.Image.Image]:
    """Convert a batch (NHW, NHWC or NCHW) to Pillow images."""
    if not pixels.size:
        raise ValueError(f"no pixels in shape {pixels.shape[1:]}")
    if pixels.ndim == 4:
        _, first, _, last = pixels.shape
        # Where both ends could be the channels, the more common count wins.
        channels = next((count for count in _CHANNEL_COUNTS if count in (first, last)), None)
        if channels is None:
            raise ValueError(f"expected 1, 3 or 4 channels, first or last, in {pixels.shape[1:]}")
        if last != channels:
            pixels = np.moveaxis(pixels, 1, 3)
        if channels == 1:
            pixels = pixels[..., 0]
    return [PIL.Image.fromarray(frame) for frame in np.ascontiguousarray(_to_uint8(pixels))]


def _to_uint8(pixels: NDArray[Any]) -> NDArray[Any]:
    """Scale pixel values to the range from 0 to 255. NaN becomes black."""
    if pixels.dtype == np.uint8:
        return pixels
    floats = pixels.astype(np.float32)
    low, high = _infer_value_range(floats)
    scaled = np.nan_to_num((floats - low) / ((high - low) or 1)).clip(0, 1)
    return np.asarray(np.rint(scaled * 255), dtype=np.uint8)


def _infer_value_range(floats: NDArray[Any]) -> tuple[float, float]:
    """Return the first common pixel range that holds the finite values, or else their own."""
    finite = floats[np.isfinite(floats)]
    if not finite.size:
        return 0, 1
    minimum = float(finite.min())
    maximum = float(finite.max())
    ranges = [(0, 1), (-1, 1)]
    if maximum > 4:  # Smaller values would all look black.
        ranges.append((0, 255))
    for low, high in ranges:
        if low - _RANGE_SLACK <= minimum and maximum <= high + _RANGE_SLACK:
            return low, high
    return minimum, maximum


def _encode_image(frame: PIL.Image.Image, file_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    frame.save(buffer, file_format, **options)
    return buffer.getvalue()
