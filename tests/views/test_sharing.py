"""A shared page, of runs in which every text holds the same private word."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from plotly.offline import get_plotlyjs

from mlx_report import Histogram, Image, Reporter, Table, find_runs
from tests.support.processes import after_step, lora
from tests.support.tiny import chat, write_rows

WORD = "alicia"


@pytest.fixture
def pages(cli, monkeypatch):
    """Returns the shared one, having seen that the usual one has the word."""
    Path(WORD).mkdir()
    monkeypatch.chdir(WORD)

    def page(*flags):
        cli("html", *flags)
        return Path("report.html").read_text().replace(get_plotlyjs(), "")

    def make(*flags):
        own, shared = page(*flags), page(*flags, "--share")
        assert WORD in own
        assert [line[:300] for line in shared.splitlines() if WORD in line] == []
        return shared

    return make


def test_a_sweep_of_the_launchers(pages, cli, tiny, tiny_args):
    shutil.copytree(tiny / "model", f"{WORD}-model")
    rows = [chat(f"{WORD} {n}?", f"{WORD} {n}") for n in range(24)]
    write_rows(WORD, train=[*rows[:12], chat(WORD, "")], valid=rows[11:20], test=rows[20:])
    flags = [*tiny_args, "--model", f"{WORD}-model", "--iters", "4", "--sample-max-tokens", "2"]
    flags += ["--adapter-path", f"of {WORD}/sweep", "--project-name", WORD, "--sample-rows", "1"]
    lora(*flags, "--data", WORD, "--sample-prompt", f"{WORD} one")
    lora(*flags, "--data", Path(WORD).resolve(), "--sample-prompt", f"{WORD} two", "--no-keep-best")
    error = after_step(3, f"int({WORD!r})")
    lora(*flags, "--data", WORD, "--save-every", "1", setup=error, code=1)
    Path(f"{WORD}.py").write_text(f"def {WORD}(answer): return 1")
    Path(f"{WORD}.txt").write_text(f"Who is {WORD}?")
    first, scorer = find_runs()[0].path, f"{WORD}.py:{WORD}"
    cli("eval", first, "--scorer", scorer, "--drift", f"{WORD}.txt", "--max-tokens", "2")
    cli("label", first, "--note", WORD, "--tag", f"~/{WORD}", "--tag", "keep")
    assert "Task on test.jsonl" in pages(first)
    shutil.copytree(f"of {WORD}", f"copy of {WORD}")
    shared = pages()
    assert "sample_prompt=#1" in shared and "keep" in shared and "adam" in shared
    assert "Not comparable" not in shared and "empty_answer" in shared


def test_a_loop_of_ones_own(pages):
    config = {"who": WORD, "mix": {f"data/{WORD}": 0.5}, "optimizer": f"by {WORD}", "width": 384}
    config |= {"lr_schedule": {"name": "cosine", "by": WORD}, "stages": [{"by": WORD}]}
    media = {"text": WORD, "table": Table([[WORD]]), "i": Image(np.zeros((2, 2)), WORD)}
    media |= {f"loss_/Users/{WORD}/a": 1.0, f"~/{WORD}": Histogram([1, 2])}
    with Reporter(log_dir="out", config=config) as reporter:
        for step in range(3):
            reporter.log(media | {"val/loss": 3 - step}, step)
    shared = pages()
    assert all(words in shared for words in ("val/loss", "384", "cosine"))


def test_an_imported_log(pages, cli):
    Path(f"{WORD}.log").write_text(
        "Iter 1: Val loss 3.000, Val took 1.0s\n"
        "Iter 10: Val loss 1.000, Val took 1.0s\n"
        f"Iter 10: Saved adapter weights to {WORD}/adapters.safetensors and "
        f"{WORD}/0000010_adapters.safetensors.\n"
        "Iter 90: Val loss 2.000, Val took 1.0s\n"
    )
    cli("import", f"{WORD}.log", "--name", "old")
    assert WORD in json.loads(cli("show", "--json"))["nearest_save"]["path"]
    assert "validation loss 1 at step 9" in pages()
