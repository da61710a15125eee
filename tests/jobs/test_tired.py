"""The slips of someone who is tired, and whether what is said of them helps."""

import contextlib
import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.processes import Job, lora

FLAGS = "--model model --data data --train --num-layers 2 --iters 4 --learning-rate 1e-3".split()


@pytest.fixture
def project(tiny):
    shutil.copytree(tiny, ".", dirs_exist_ok=True)


def command_after(label, output):
    return shlex.split(output.partition(label)[2].strip().splitlines()[0])


@pytest.mark.usefixtures("project")
def test_a_resume_from_another_folder_leaves_the_advice_true(cli):
    lora(*FLAGS)
    shutil.copytree("adapters", "twin")
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        Job("mlx_report.cli", ["resume", "../adapters", "--iters", "6"]).wait()
    program, *words = command_after("Try: ", cli("show", "adapters"))
    Job(program, [*words, "--max-tokens", "1"]).wait()
    assert list(json.loads(cli("compare", "--json"))["differences"]) == ["iters"]
