"""The progress lines that an evaluation writes to a log."""

from types import SimpleNamespace

import pytest

from mlx_report.evaluation import batching


@pytest.mark.parametrize(("pause", "lines"), [(0, 1), (60, 0)])
def test_short_pieces_of_work_add_up_to_a_line(pause, lines, monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: now))
    progress = None
    for label in ("loss", "answers"):
        progress = batching.Progress(label, previous=progress)
        for _ in progress.track(iter([["row"]]), total=1):
            now += 20
        now += pause
    assert len(capsys.readouterr().err.splitlines()) == lines
