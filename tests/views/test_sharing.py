"""`html --share`, on runs in which every text contains the same private word."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from plotly.offline import get_plotlyjs

from mlx_report import Histogram, Image, Reporter, Table, find_runs
from tests.support.processes import after_step, lora
from tests.support.tiny import chat, write_rows

PRIVATE_WORD = "alicia"


@pytest.fixture
def render_shared_page(cli, monkeypatch):
    """Provide a function that returns the shared page's HTML.

    It first checks that the private word is in the normal page, and not in the shared one.
    """
    Path(PRIVATE_WORD).mkdir()
    monkeypatch.chdir(PRIVATE_WORD)

    def render(*flags):
        cli("html", *flags)
        return Path("report.html").read_text().replace(get_plotlyjs(), "")

    def render_and_check(*flags):
        private = render(*flags)
        shared = render(*flags, "--share")
        assert PRIVATE_WORD in private
        assert [line[:300] for line in shared.splitlines() if PRIVATE_WORD in line] == []
        return shared

    return render_and_check


@pytest.mark.slow
def test_shared_page_of_a_launcher_sweep_has_no_private_text(
    render_shared_page, cli, tiny, tiny_args
):
    shutil.copytree(tiny / "model", f"{PRIVATE_WORD}-model")
    rows = [chat(f"{PRIVATE_WORD} {n}?", f"{PRIVATE_WORD} {n}") for n in range(24)]
    write_rows(
        PRIVATE_WORD, train=[*rows[:12], chat(PRIVATE_WORD, "")], valid=rows[11:20], test=rows[20:]
    )
    flags = [
        *tiny_args,
        "--model",
        f"{PRIVATE_WORD}-model",
        "--iters",
        "4",
        "--sample-max-tokens",
        "2",
    ]
    flags += [
        "--adapter-path",
        f"of {PRIVATE_WORD}/sweep",
        "--project-name",
        PRIVATE_WORD,
        "--sample-rows",
        "1",
    ]
    lora(*flags, "--data", PRIVATE_WORD, "--sample-prompt", f"{PRIVATE_WORD} one")
    lora(
        *flags,
        "--data",
        Path(PRIVATE_WORD).resolve(),
        "--sample-prompt",
        f"{PRIVATE_WORD} two",
        "--no-keep-best",
    )
    error = after_step(3, f"int({PRIVATE_WORD!r})")
    lora(*flags, "--data", PRIVATE_WORD, "--save-every", "1", setup=error, code=1)
    Path(f"{PRIVATE_WORD}.py").write_text(f"def {PRIVATE_WORD}(answer): return 1")
    Path(f"{PRIVATE_WORD}.txt").write_text(f"Who is {PRIVATE_WORD}?")
    first = find_runs()[0].path
    scorer = f"{PRIVATE_WORD}.py:{PRIVATE_WORD}"
    cli("eval", first, "--scorer", scorer, "--drift", f"{PRIVATE_WORD}.txt", "--max-tokens", "2")
    cli("label", first, "--note", PRIVATE_WORD, "--tag", f"~/{PRIVATE_WORD}", "--tag", "keep")
    assert "4 of 4 correct (100%) on test.jsonl" in render_shared_page(first)
    shutil.copytree(f"of {PRIVATE_WORD}", f"copy of {PRIVATE_WORD}")
    shared = render_shared_page()
    assert "sample_prompt=#1" in shared
    assert "keep" in shared
    assert "adam" in shared
    assert "Not comparable" not in shared
    assert "empty_answer" in shared


def test_shared_page_of_a_custom_loop_has_no_private_text(render_shared_page):
    config = {
        "who": PRIVATE_WORD,
        "mix": {f"data/{PRIVATE_WORD}": 0.5},
        "optimizer": f"by {PRIVATE_WORD}",
        "width": 384,
    }
    config |= {
        "lr_schedule": {"name": "cosine", "by": PRIVATE_WORD},
        "stages": [{"by": PRIVATE_WORD}],
    }
    media = {
        "text": PRIVATE_WORD,
        "table": Table([[PRIVATE_WORD]]),
        "i": Image(np.zeros((2, 2)), PRIVATE_WORD),
    }
    media |= {f"loss_/Users/{PRIVATE_WORD}/a": 1.0, f"~/{PRIVATE_WORD}": Histogram([1, 2])}
    with Reporter(log_dir="out", config=config) as reporter:
        for step in range(3):
            reporter.log(media | {"val/loss": 3 - step}, step)
    shared = render_shared_page()
    for text in ("val/loss", "384", "cosine"):
        assert text in shared


def test_shared_page_of_an_imported_log_has_no_private_text(render_shared_page, cli):
    Path(f"{PRIVATE_WORD}.log").write_text(
        "Iter 1: Val loss 3.000, Val took 1.0s\n"
        "Iter 10: Val loss 1.000, Val took 1.0s\n"
        f"Iter 10: Saved adapter weights to {PRIVATE_WORD}/adapters.safetensors and "
        f"{PRIVATE_WORD}/0000010_adapters.safetensors.\n"
        "Iter 90: Val loss 2.000, Val took 1.0s\n"
    )
    cli("import", f"{PRIVATE_WORD}.log", "--name", "old")
    assert PRIVATE_WORD in json.loads(cli("show", "--json"))["nearest_save"]["path"]
    assert "validation loss 1 at step 9" in render_shared_page()
