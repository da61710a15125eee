"""Images and videos."""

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
_LEAST_SIDE = 8  # of what is taken for an image without being called one


class EncodedImage(EncodedMedia):
    """An encoded image file: `data` holds its bytes, and `size` its width and height."""

    def open(self) -> PIL.Image.Image:
        """As a Pillow image."""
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

    kind, suffix = "image", "png"

    def __init__(self, data: Any, caption: str | None = None) -> None:
        self._keep(_encode(_grid(_as_frames(data)), "PNG"), caption)


class Video(EncodedImage):
    """A GIF, from an array of frames (THW, THWC or TCHW; floats or bytes)."""

    kind, suffix = "video", "gif"

    def __init__(self, data: Any, fps: float = 4, caption: str | None = None) -> None:
        if not 0.01 <= fps <= 100:  # A GIF counts time in hundredths of a second, in 16 bits.
            raise ValueError(f"fps must be from 0.01 to 100, not {fps}")
        pixels = to_numpy(data)
        if pixels.ndim not in (3, 4):
            raise ValueError(f"a video has 3 or 4 dimensions, not shape {pixels.shape}")
        first, *rest = _frames(pixels)
        gif = _encode(first, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        self._keep(gif, caption)


def convert_visuals(name: str, data: Any, fps: float) -> dict[str, Media]:
    """An image, a batch of images as a grid, or a 5-D array as a batch of videos."""
    if is_picture(data) or (isinstance(data, list | tuple) and any(map(is_picture, data))):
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


def thumbnail_html(image: Image) -> str:
    """Return the markup of a small copy, for a table's cell."""
    try:
        thumbnail = image.open()
        thumbnail.thumbnail(_THUMBNAIL_SIZE)
        source = to_data_url(_encode(thumbnail, "WEBP"), "image/webp")
    except (OSError, SyntaxError):  # Pillow raises both for a damaged file.
        return "Its file is damaged."
    return add_caption(f'<img src="{source}" alt="">', image.caption)


def is_picture(value: Any) -> bool:
    """A Pillow image, or a matplotlib figure or its axes."""
    return isinstance(value, PIL.Image.Image) or hasattr(getattr(value, "figure", 0), "savefig")


def is_batch_of_images(pixels: NDArray[Any]) -> bool:
    """A convolution's weights have four dimensions too, but small kernels and negative values."""
    if pixels.ndim != 4 or not pixels.size:
        return False
    _, first, height, last = pixels.shape
    ends = ((first, last), (last, first))
    fits = any(count in (1, 3, 4) and min(side, height) >= _LEAST_SIDE for count, side in ends)
    return fits and (pixels.dtype == np.uint8 or bool(0 <= pixels.min() <= pixels.max() <= 1))


def _as_frames(data: Any) -> list[PIL.Image.Image]:
    if isinstance(data, Image):
        return [data.open()]
    if isinstance(data, list | tuple) and any(
        isinstance(e, Image) or is_picture(e) or getattr(e, "ndim", 0) > 1 for e in data
    ):
        return [frame for each in data for frame in _as_frames(each)]
    if isinstance(data, str | os.PathLike):
        data = PIL.Image.open(io.BytesIO(Path(data).read_bytes()))
    elif is_picture(data) and not isinstance(data, PIL.Image.Image):
        data.figure.savefig(file := io.BytesIO(), format="png")
        data = PIL.Image.open(file)
    if isinstance(data, PIL.Image.Image):
        if data.mode in ("L", "RGB", "RGBA"):
            return [data]
        if not data.mode.startswith(("I", "F")):  # Those have one wide channel, to be scaled.
            return [data.convert("RGBA")]
    pixels = to_numpy(data)
    if pixels.ndim not in (2, 3, 4):
        raise ValueError(f"an image has 2 or 3 dimensions and a batch 4, not shape {pixels.shape}")
    is_grey_batch = pixels.ndim == 3 and not {pixels.shape[0], pixels.shape[2]} & {1, 3, 4}
    return _frames(pixels if pixels.ndim == 4 or is_grey_batch else pixels[None])


def _grid(frames: list[PIL.Image.Image]) -> PIL.Image.Image:
    if len(frames) == 1:
        return frames[0]
    across = math.ceil(math.sqrt(len(frames)))
    width, height = (max(frame.size[axis] for frame in frames) + _GRID_GAP for axis in (0, 1))
    size = across * width - _GRID_GAP, math.ceil(len(frames) / across) * height - _GRID_GAP
    grid = PIL.Image.new("RGBA", size)
    for index, frame in enumerate(frames):
        grid.paste(frame, (index % across * width, index // across * height))
    return grid


def _frames(pixels: NDArray[Any]) -> list[PIL.Image.Image]:
    if not pixels.size:
        raise ValueError(f"no pixels in shape {pixels.shape[1:]}")
    if pixels.ndim == 4:
        first, last = pixels.shape[1], pixels.shape[3]
        # Where both ends could be the channels, three is the likeliest count and four the least.
        likely = [count for count in (3, 1, 4) if count in (first, last)]
        if not likely:
            raise ValueError(f"expected 1, 3 or 4 channels, first or last, in {pixels.shape[1:]}")
        pixels = pixels if last == likely[0] else np.moveaxis(pixels, 1, 3)
        pixels = pixels[..., 0] if likely[0] == 1 else pixels
    return [PIL.Image.fromarray(frame) for frame in np.ascontiguousarray(_to_bytes(pixels))]


def _to_bytes(pixels: NDArray[Any]) -> NDArray[Any]:
    """Scale by the first usual range that holds the values, or else by their own."""
    if pixels.dtype == np.uint8:
        return pixels
    floats = pixels.astype(np.float32)
    finite = floats[np.isfinite(floats)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    ranges = [(0, 1), (-1, 1), *([(0, 255)] if most > 4 else [])]  # Less would be all black.
    slack = 0.05  # A decoder's output overshoots its range a little.
    fitting = (r for r in ranges if r[0] - slack <= least and most <= r[1] + slack)
    low, high = next(fitting, (least, most))
    scaled = np.nan_to_num((floats - low) / ((high - low) or 1)).clip(0, 1)
    return np.asarray(np.rint(scaled * 255), dtype=np.uint8)


def _encode(frame: PIL.Image.Image, file_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    frame.save(buffer, file_format, **options)
    return buffer.getvalue()
