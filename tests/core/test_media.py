import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_report import Image, Video
from mlx_report.core.media import visuals

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "data",
    [
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.float32),
        PIXELS / 127.5 - 1,
        mx.array(PIXELS) / 255,
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
    ],
    ids=["bytes", "channels first", "ints", "0 to 255", "-1 to 1", "mlx", "torch"],
)
def test_every_layout_and_range_gives_the_same_picture(data):
    assert np.array_equal(Image(data).open(), PIXELS)


def test_a_half_is_grey_and_nan_is_black():
    image = Image(mx.array([[0.5, float("nan")]], mx.bfloat16))
    assert np.asarray(image.open()).tolist() == [[128, 0]]


def test_an_image_can_come_from_a_file(tmp_path):
    Image(PIXELS).open().save(tmp_path / "a.png")
    assert np.array_equal(Image(tmp_path / "a.png").open(), PIXELS)


@pytest.mark.parametrize("shape", [(2, 4, 3, 8, 6), (2, 4, 8, 6, 3), (2, 4, 1, 8, 6)])
def test_five_dimensions_are_a_batch_of_gifs(shape):
    videos = visuals("clip", mx.random.uniform(shape=shape), fps=5)
    assert list(videos) == ["clip/0", "clip/1"]
    gif = videos["clip/1"].open()
    assert (gif.format, gif.size, gif.n_frames, gif.info["duration"]) == ("GIF", (6, 8), 4, 200)


@pytest.mark.parametrize("shape", [(4,), (4, 4), (2, 3, 4, 4), (1, 1, 1, 3, 4, 4), (5, 6, 7)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="expected"):
        visuals("x", np.zeros(shape), fps=4)


def test_a_bad_rate_is_refused():
    with pytest.raises(ValueError, match="fps"):
        Video(np.zeros((2, 4, 4)), fps=0)
