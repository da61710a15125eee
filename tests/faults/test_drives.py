"""`check --write` and `ship` on drives that add twins, are full, or are named by their top."""

import errno
import io
import json
import os
import shutil
from pathlib import Path

import pytest

from mlx_report.cli import main
from tests.support.processes import lora
from tests.support.tiny import write_plain_text

CHECK = "check --model model --data data --write out/clean".split()


@pytest.fixture(autouse=True)
def _project(tiny, _in_own_folder):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)
    Path("out").mkdir()


def twin(path):
    return Path(path).with_name(f"._{Path(path).name}")


@pytest.fixture
def _exfat(monkeypatch):
    """As macOS treats such a drive: a new file gets a twin, which a rename moves too."""
    stock_open = io.open
    stock_replace = os.replace

    def open_with_twin(file, mode="r", *rest, **named):
        if "w" in mode and isinstance(file, str | Path) and "/out/" in str(Path(file).resolve()):
            with stock_open(twin(file), "wb") as other:
                other.write(b"\0\5\26\7\0\2\0\0Mac OS X\xff")
        return stock_open(file, mode, *rest, **named)

    def replace_with_twin(source, target):
        stock_replace(source, target)
        if twin(source).exists():
            stock_replace(twin(source), twin(target))

    monkeypatch.setattr("builtins.open", open_with_twin)
    monkeypatch.setattr("io.open", open_with_twin)
    monkeypatch.setattr("os.replace", replace_with_twin)


@pytest.mark.usefixtures("_exfat")
def test_a_clean_copy_among_twins():
    assert main(CHECK) == 0
    assert Path("out/clean/._train.jsonl").exists()
    copy = {path.name: path.read_text() for path in Path("out/clean").glob("[!.]*")}
    assert copy == {path.name: path.read_text() for path in Path("data").iterdir()}


@pytest.mark.slow
@pytest.mark.usefixtures("_exfat")
def test_a_fused_model_among_twins(tiny_args, cli):
    write_plain_text("text")
    lora(*tiny_args, "--data", "text")
    for _ in range(2):
        shipped = json.loads(cli("ship", "adapters", "-o", "out/model", "--fuse", "--json"))
        assert shipped["outcome"] == "verified"
        assert Path("out/model/._config.json").exists()


def test_a_full_disk_leaves_no_half_copy(monkeypatch, capsys):
    stock_open = io.open

    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_until_full(file, mode="r", *rest, **named):
        is_late = "w" in mode and str(file).endswith("valid.jsonl")
        return Full() if is_late else stock_open(file, mode, *rest, **named)

    monkeypatch.setattr("io.open", open_until_full)
    assert main(CHECK) == 2
    assert list(Path("out").iterdir()) == []
    assert "cannot write out/clean: No space left" in capsys.readouterr().err


@pytest.mark.slow
def test_the_top_of_a_drive_is_refused_at_once_and_the_advice_works(tiny_args, monkeypatch, capsys):
    write_plain_text("text")
    lora(*tiny_args, "--data", "text")
    monkeypatch.setattr("os.path.ismount", lambda path: Path(path) == Path("out").resolve())
    assert main(["ship", "adapters", "-o", "out"]) == 2
    (refusal,) = capsys.readouterr().err.splitlines()
    assert main(["ship", "adapters", "-o", refusal.split()[-1]]) == 0
