"""Held-out rows with images, and which of them leaked from the training set."""

import io
from pathlib import Path

import datasets
import PIL.Image
import pytest

from mlx_report import evaluate
from tests.support.processes import Job
from tests.support.tiny_vlm import make_vlm

pytestmark = pytest.mark.external


def encode_image(shade):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (28, 28), (shade, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def write_split(name, rows):
    columns = {"image": [], "messages": []}
    for image, question in rows:
        columns["image"].append({"bytes": image, "path": None})
        columns["messages"].append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": "red"}]
        )
    split = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    split.to_parquet(f"data/{name}.parquet")


def test_a_row_leaks_only_if_its_image_and_its_text_match(tiny, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    make_vlm(Path("model"), tiny / "model")
    Path("data").mkdir()
    held_out = [(encode_image(shade), f"Shade {shade}?") for shade in range(6)]
    same_text = (encode_image(100), "Shade 1?")
    same_image = (encode_image(2), "Another question?")
    write_split("train", [same_text, same_image, held_out[3], held_out[4]])
    write_split("validation", held_out)
    flags = "--model model --dataset data --iters 2 --batch-size 1 --output-path adapters"
    setup = "import sys; del sys.modules['torch']"  # `datasets` trips over the blocked import.
    Job("mlx_report.cli", ["vlm", *flags.split()], setup, HF_DATASETS_CACHE="cache").wait()

    result = evaluate("adapters", generate=False).as_json()
    assert result["examples"] == 4
    assert result["results"][-1]["leaked"] == 2
