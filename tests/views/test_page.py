"""The page, in a real Chromium."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from mlx_report import Histogram, Image, Reporter
from mlx_report.cli import main

HOSTILE = '</script><img src=x onerror="alert(1)"><a href="x">%{y}</a>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    """The `chromium` on the path, the one that CHROMIUM names, or else Playwright's own."""
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def open_page(browser):
    problems, pages = [], []

    def open_it(**options):
        assert main(["html", "-o", "page.html"]) == 0
        page, url = browser.new_page(**options), Path("page.html").resolve().as_uri()
        pages.append(page)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url != url and problems.append(request.url))
        page.goto(url)
        page.wait_for_selector(".chart .scatterlayer .trace")
        return page

    yield open_it
    for page in pages:
        page.close()
    assert problems == []


def make_run(name, floor):
    with Reporter(name=name, config={"floor": floor, HOSTILE: HOSTILE}) as reporter:
        for step in range(40):
            loss = math.nan if step == 20 else floor + 0.9**step + step % 2
            reporter.log({"train_loss": loss, HOSTILE: step}, step)
            if step % 10 == 0:
                media = {"said": HOSTILE, "saw": Image(np.eye(8), HOSTILE), "h": Histogram([1, 2])}
                reporter.log({"val_loss": floor + abs(step - 10), **media}, step)


def test_a_run_is_drawn_and_its_controls_work(open_page):
    make_run("one", 1)
    page = open_page()

    def loss_chart(expression):
        return page.evaluate(f"(chart => {expression})(document.querySelector('.chart'))")

    assert "validation loss 1 at step 10" in page.inner_text("#verdict")
    assert page.locator(".chart .main-svg .trace").count() >= 5
    assert loss_chart("chart.data.map(trace => trace.name)") == ["train_loss", "val_loss", "best"]
    assert loss_chart("[chart.data[0].y[20], chart.data[2].x[0]]") == [None, 10]
    assert page.evaluate("document.querySelector('.gallery img').naturalWidth") == 8

    area = page.locator(".chart .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 200, steps=3)
    page.mouse.up()
    assert loss_chart("chart.layout.xaxis.range[1]") < 30
    page.fill("#smoothing", "0.9")
    assert loss_chart("Math.abs(chart.data[1].y[39] - chart.data[1].y[38])") < 0.1
    page.check("#log")
    page.select_option("#axis", "minutes")
    assert loss_chart("[chart.layout.yaxis.type, chart.data[0].x[39] < 1]") == ["log", True]


def test_a_sweep_on_a_dark_phone_with_text_that_stays_text(open_page):
    make_run("loser", 2)
    make_run(HOSTILE, 1)
    page = open_page(viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert f"{HOSTILE} won" in page.inner_text("#verdict")
    assert HOSTILE in page.inner_text("#samples")
    assert f"{HOSTILE} train_loss" in page.locator(".legendtext").all_text_contents()
    assert page.locator("img[src=x], .chart a[*|href]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(16, 19, 23)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(246, 247, 249)"


def test_much_media_does_not_make_a_large_page():
    draw = np.random.default_rng(0)
    with Reporter() as reporter:
        for step in range(80):
            reporter.log({"noise": Image(draw.random((128, 128, 3))), "text": "<" * 9000}, step)
    assert main(["html"]) == 0
    assert Path("report.html").stat().st_size < 8e6
    assert "earlier steps are in the run" in Path("report.html").read_text()
