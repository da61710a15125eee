import json
from typing import NamedTuple

import pytest

from mlx_report.cli import main


class CheckOutput(NamedTuple):
    exit_code: int
    report: dict


@pytest.fixture
def check(tiny, capsys):
    """Return a function that runs `check --json`, and returns its exit code and report."""

    def run_check(*flags, data="data", model=tiny / "model"):
        capsys.readouterr()
        code = main(["check", "--model", str(model), "--data", str(data), "--json", *flags])
        return CheckOutput(code, json.loads(capsys.readouterr().out))

    return run_check
