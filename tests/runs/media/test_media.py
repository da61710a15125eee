"""Images, videos, audio and tables: what they accept, and how they read back from a run."""

import io
from pathlib import Path

import mlx.core as mx
import numpy as np
import pandas
import PIL.Image
import pytest
import soundfile
import torch
from matplotlib.figure import Figure

from mlx_report import Audio, Histogram, Image, Reporter, Run, Table, Text, Video, find_runs
from mlx_report.runs.media import convert_visuals
from tests.support import readback
from tests.support.processes import python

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
def test_every_layout_and_range_gives_the_same_image(data):
    assert np.array_equal(Image(data).open(), PIXELS)


def test_a_half_is_grey_and_nan_is_black():
    image = Image(mx.array([[0.5, float("nan")]], mx.bfloat16))
    assert np.asarray(image.open()).tolist() == [[128, 0]]


def test_an_image_can_come_from_a_file(tmp_path):
    Image(PIXELS).open().save(tmp_path / "a.png")
    assert np.array_equal(Image(tmp_path / "a.png").open(), PIXELS)


@pytest.mark.parametrize("shape", [(2, 4, 3, 8, 6), (2, 4, 8, 6, 3), (2, 4, 1, 8, 6)])
def test_five_dimensions_are_a_batch_of_gifs(shape):
    videos = convert_visuals("clip", mx.random.uniform(shape=shape), fps=5)
    assert list(videos) == ["clip/0", "clip/1"]
    gif = videos["clip/1"].open()
    assert gif.format == "GIF"
    assert gif.size == (6, 8)
    assert gif.n_frames == 4
    assert gif.info["duration"] == 200


@pytest.mark.parametrize("shape", [(4,), (1, 1, 1, 3, 4, 4)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="dimensions"):
        convert_visuals("x", np.zeros(shape), fps=4)


def test_a_frame_rate_of_zero_is_refused():
    with pytest.raises(ValueError, match="fps"):
        Video(np.zeros((2, 4, 4)), fps=0)


def log_and_read_back(value):
    with Reporter() as reporter:
        reporter.log({"x": value}, 1)
    return next(Run(reporter.path).media("x"))[1]


def test_figures_images_and_batches_need_no_wrapper():
    figure = Figure(figsize=(2, 1), dpi=50)
    assert log_and_read_back(figure).size == log_and_read_back(figure.subplots()).size == (100, 50)
    assert log_and_read_back(PIL.Image.new("P", (3, 2))).size == (3, 2)
    grid = log_and_read_back(mx.random.uniform(shape=(5, 3, 10, 8)))
    assert grid.size == (3 * 8 + 4, 2 * 10 + 2)
    assert isinstance(
        log_and_read_back(mx.random.normal((16, 3, 3, 3))), Histogram
    )  # a convolution
    tiles = [PIL.Image.new("L", (2, 2), shade) for shade in (7, 9)]
    (image,) = convert_visuals("x", tiles, fps=4).values()
    assert [image.open().getpixel((x, 0))[0] for x in (0, 4)] == [7, 9]


@pytest.mark.parametrize(
    "table",
    [
        Table([("cat", mx.array(1)), ["dog", np.float32("nan")]], ["name", "n"]),
        Table([{"name": "cat", "n": 1}, {"n": float("nan"), "name": "dog"}]),
        Table({"name": ["cat", "dog"], "n": np.array([1, np.nan])}),
        pandas.DataFrame({"name": ["cat", "dog"], "n": [1, None]}),
        pandas.DataFrame({"name": ["cat", "dog"], "n": [1, None]}).set_index("name"),
    ],
)
def test_a_table_accepts_rows_dicts_columns_and_data_frames(table):
    stored = log_and_read_back(table)
    assert stored.columns == ["name", "n"]
    assert stored.rows == [["cat", 1], ["dog", "NaN"]]


def test_a_confusion_matrix_counts_by_actual_class():
    stored = log_and_read_back(
        Table.confusion_matrix(mx.array([0, 0, 1]), [0, 1, 1], ["cat", "dog", "owl"])
    )
    assert stored.rows == [["cat", 1, 1, 0], ["dog", 0, 1, 0], ["owl", 0, 0, 0]]
    assert stored.heat_map
    assert Table.confusion_matrix(["b", "a"], ["a", "a"]).rows == [["a", 1, 0], ["b", 1, 0]]


def test_audio_reads_back_as_a_wav_file():
    stereo = mx.array([[0, 0.5, -1], [1, 0, 0]])
    stored = log_and_read_back(Audio(stereo, 24000, "two"))
    samples, rate = soundfile.read(io.BytesIO(stored.data))
    assert rate == 24000
    assert stored.caption == "two"
    np.testing.assert_allclose(samples.T, stereo, atol=1e-4)
    with pytest.raises(ValueError, match="sample_rate"):
        Audio(stereo)


def test_ambiguous_table_and_image_inputs_are_read_correctly():
    assert Table(pandas.DataFrame([[1, 2]], columns=["a", "a"])).rows == [[1, 2]]
    assert Table({"prompt": "abc", "score": 1}).rows == [["abc", 1]]
    matrix = Table.confusion_matrix(np.array([[1], [1], [0]]), [1, 1, 1], labels=[1, 0])
    assert matrix.rows == [["1", 2, 0], ["0", 1, 0]]
    with pytest.raises(ValueError, match="no column named 'A'"):
        Table([{"a": 1}], ["A"])
    assert np.asarray(Image(np.eye(2, dtype=int)).open()).max() == 255
    assert Image([np.zeros((5, 5))] * 3).size == (12, 12)
    assert Image(np.zeros((9, 5, 5))).size[0] == 19


@pytest.mark.parametrize(
    "cell", [Image(PIXELS), PIL.Image.fromarray(PIXELS), [Image(PIXELS)]], ids=type
)
def test_a_table_keeps_its_images(cell):
    stored = log_and_read_back(Table([["cat", cell]], columns=["label", "image"]))
    assert np.array_equal(stored.rows[0][1].open(), PIXELS)
    assert stored._repr_html_().count("<img") == 1


def test_a_table_keeps_text_and_sound():
    sound = Audio(np.zeros(80), 8000, "silence")
    ((text, stored),) = log_and_read_back(Table([[Text("hi"), sound]])).rows
    assert text == "hi"
    assert stored.data == sound.data


@pytest.mark.parametrize(
    ("cell", "text"), [(object(), "<object>"), ({"a": Image(PIXELS)}, "<dict>")]
)
def test_a_table_never_holds_the_address_of_an_object(cell, text):
    with pytest.warns(RuntimeWarning):
        assert Table([[cell]]).rows == [[text]]


@pytest.mark.slow
def test_trackers_get_a_tables_images_or_their_file_names(cli):
    result = python("""
        import numpy as np
        from mlx_report import Image, Reporter, Table
        with Reporter("tensorboard,wandb,swanlab,mlflow,trackio") as reporter:
            reporter.log({"cats": Table([[Image(np.zeros((8, 8, 3))), "cat"], [None, "dog"]])}, 1)
    """)
    (run,) = find_runs()
    (file,) = run.path.glob("media/*.png")
    (to_wandb,) = Path("wandb").glob("offline-*/files/media/table/*.json")
    (to_tensorboard,) = readback.tensorboard_events(run.path).Tensors("cats")
    assert "mlx-report" not in result.stderr
    assert "Image" in to_wandb.read_text()
    assert file.name.encode() in to_tensorboard.tensor_proto.string_val[0]
    cli("html", run.path, "-o", "page.html")
    assert "data:image/webp" in Path("page.html").read_text()
