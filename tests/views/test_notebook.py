"""What a real Jupyter kernel displays."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import environment


@pytest.fixture
def run_cell():
    """Provide a function that runs code, and returns the type and HTML of message HTML output."""
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(Path.cwd()), env=environment())

    def execute(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert not [message for message in messages if message["msg_type"] == "error"]
        outputs = (
            message for message in messages if "text/html" in message["content"].get("data", {})
        )
        return [
            (message["msg_type"], message["content"]["data"]["text/html"]) for message in outputs
        ]

    execute("import sys; sys.modules.update(torch=None, wandb=None, swanlab=None)")
    execute("from mlx_report import *; import numpy as np")
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)
    sys.modules.pop("ipykernel", None)  # Later tests would take this process for a notebook.


def test_training_progress_runs_and_media_are_displayed_as_html(run_cell, tiny):
    paths = {"model": str(tiny / "model"), "data": str(tiny / "data")}
    *live, (_, result) = run_cell(
        f"fine_tune(**{paths}, num_layers=2, iters=20, learning_rate=1e-3, run_name='<b>x')"
    )
    assert [kind for kind, _ in live].count("display_data") == 2  # A bar and a chart, then updates.
    bars = [html for _, html in live if "<progress" in html]
    charts = [html for _, html in live if "<img" in html]
    assert 'value="20" max="20"' in bars[-1]
    assert "loss: " in bars[-1]
    assert charts[0] != charts[-1]
    assert "Verdict:" in result
    assert "data:image/png" in result
    assert "&lt;b&gt;x" in result
    assert "<script" not in result

    ((_, table),) = run_cell("find_runs()[-1:]")
    assert re.search("&lt;b&gt;x</td><td>finished", table)
    outputs = run_cell("""
        display(Text("<i>"), Histogram([1, 2]), Image(np.eye(4)), Video(np.ones((2, 4, 4))))
        display(Table([{"a": "<i>"}]), Audio(np.zeros(8), 8000))
    """)
    tags = [re.match(r"<(\w+)", html)[1] for _, html in outputs]
    assert tags == ["pre", "div", "img", "img", "table", "audio"]
    assert not [html for _, html in outputs if "<i>" in html]


def test_nested_tracked_loops_share_one_output(run_cell):
    outputs = run_cell("""
        for epoch in ProgressMeter.track(range(2), "<outer>"):
            for batch in ProgressMeter.track(range(3), "inner", leave=False):
                pass
    """)
    assert [kind for kind, _ in outputs].count("display_data") == 1
    assert max(html.count("<progress") for _, html in outputs) == 2
    assert outputs[-1][1].startswith('&lt;outer&gt; [2/2] <progress value="2" max="2">')
