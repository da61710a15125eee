"""Fixtures for the export tests."""

import json

import pytest

from mlx_report.cli import main


@pytest.fixture
def ship(capsys):
    """Return a function that runs `mlx_report ship`, checks its exit code and parses its JSON."""

    def call(*args, code=0):
        capsys.readouterr()
        assert main(["ship", *args, "--json"]) == code, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return call
