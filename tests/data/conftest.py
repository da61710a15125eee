import json

import pytest

from mlx_report.cli import main


@pytest.fixture
def check(tiny, capsys):
    """Returns the exit code and the JSON."""

    def call(*flags, data="data", model=tiny / "model"):
        capsys.readouterr()
        code = main(["check", "--model", str(model), "--data", str(data), "--json", *flags])
        return code, json.loads(capsys.readouterr().out)

    return call
