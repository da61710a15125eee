"""What a real Jupyter kernel displays."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import environment


@pytest.fixture
def cell():
    """Runs code, and returns the messages that have HTML."""
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(Path.cwd()), env=environment())

    def execute(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert not [each for each in messages if each["msg_type"] == "error"]
        shown = (each for each in messages if "text/html" in each["content"].get("data", {}))
        return [(each["msg_type"], each["content"]["data"]["text/html"]) for each in shown]

    execute("import sys; sys.modules.update(torch=None, wandb=None, swanlab=None)")
    execute("from mlx_report import *; import numpy as np")
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)
    sys.modules.pop("ipykernel", None)  # Later tests would take this process for a notebook.


def test_training_runs_and_media_display_themselves(cell, tiny):
    paths = {"model": str(tiny / "model"), "data": str(tiny / "data")}
    *live, (_, result) = cell(
        f"fine_tune(**{paths}, num_layers=2, iters=20, learning_rate=1e-3, run_name='<b>x')"
    )
    assert [kind for kind, _ in live].count("display_data") == 2  # a bar and a chart, in place
    bars, charts = ([html for _, html in live if tag in html] for tag in ("<progress", "<img"))
    assert 'value="20" max="20"' in bars[-1] and "loss: " in bars[-1] and charts[0] != charts[-1]
    assert "Verdict:" in result and "data:image/png" in result
    assert "&lt;b&gt;x" in result and "<script" not in result

    ((_, table),) = cell("find_runs()[-1:]")
    assert re.search("&lt;b&gt;x</td><td>finished", table)
    shown = cell("""
        display(Text("<i>"), Histogram([1, 2]), Image(np.eye(4)), Video(np.ones((2, 4, 4))))
        display(Table([{"a": "<i>"}]), Audio(np.zeros(8), 8000))
    """)
    tags = [re.match(r"<(\w+)", html)[1] for _, html in shown]
    assert tags == ["pre", "div", "img", "img", "table", "audio"]
    assert not [html for _, html in shown if "<i>" in html]
