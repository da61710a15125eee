import json

import pytest

from mlx_report.cli import main


@pytest.fixture
def ship(capsys):
    def call(*words, code=0):
        capsys.readouterr()
        assert main(["ship", *words, "--json"]) == code, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return call
