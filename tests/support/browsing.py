"""Reading and working the page, in a real Chromium."""

import math
from types import SimpleNamespace

import numpy as np

from mlx_report import Histogram, Image, Reporter

HOSTILE = '</script><img src=x onerror="alert(1)"><a href="x">%{y}</a>'


def figure_of(page, title):
    """Wait for the page, and locate the chart with this title."""
    page.wait_for_selector("body[aria-busy=false]", timeout=120_000)
    return page.locator("[data-chart]").filter(has=page.locator(f"b:text-is({title!r})"))


def drawn(page, title="loss"):
    """Return what Plotly has really drawn in a chart."""
    state = figure_of(page, title).evaluate("""figure => {
        const chart = figure.querySelector(".chart"), {xaxis, yaxis} = chart._fullLayout;
        const texts = (selector) => [...figure.querySelectorAll(selector)].map(e => e.textContent);
        return {
            traces: Object.fromEntries(chart._fullData.map(trace => [trace.name, trace.y])),
            colours: [...chart.querySelectorAll(".js-line")].map(line => line.style.stroke),
            x: xaxis.range, y: yaxis.range.map(yaxis.r2d), scale: yaxis.type,
            axis: xaxis.title.text, x_labels: texts(".xtick"), y_labels: texts(".ytick"),
            remarks: texts(".remarks span")[0], empty: texts(".empty")[0],
            reading: texts("output")[0],
        };
    }""")
    return SimpleNamespace(**state)


def zoom_in(page):
    """Drag a box over part of the loss chart."""
    area = figure_of(page, "loss").locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 5, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 2 * box["width"] / 5, box["y"] + 200, steps=3)
    page.mouse.up()


def make_run(name, floor):
    """Log a run with a gap in its loss, media, and HTML in its names."""
    with Reporter(name=name, config={"floor": floor, HOSTILE: HOSTILE}) as reporter:
        for step in range(40):
            loss = math.nan if step == 20 else floor + 0.9**step + step % 2
            reporter.log({"train_loss": loss, HOSTILE: step}, step)
            if step % 10 == 0:
                media = {"said": HOSTILE, "saw": Image(np.eye(8), HOSTILE), "h": Histogram([1, 2])}
                reporter.log({"val_loss": floor + abs(step - 10), **media}, step)
