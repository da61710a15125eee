"""The HTML page's charts, runs table and galleries, in a real Chromium."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from plotly.offline import get_plotlyjs

from mlx_report import Image, Reporter
from mlx_report.cli import main
from tests.support.browsing import HOSTILE, drawn, figure_of, make_run, zoom_in
from tests.support.processes import lora
from tests.support.runs import store


@pytest.mark.external
def test_controls_are_independent_and_survive_back_navigation(open_page):
    make_run("one", 1)
    page = open_page()
    first = drawn(page)
    assert "validation loss 1 at step 10" in page.inner_text("#verdict")
    assert list(first.traces) == ["train_loss", "val_loss", "best"]
    assert first.traces["train_loss"][20] is None

    zoom_in(page)
    zoomed = drawn(page)
    assert zoomed.x[1] < 30
    page.click(".key:text('val_loss')")
    page.fill("#smoothing", "0.9")
    page.check("#log")
    page.click("#theme")
    page.goto("about:blank")
    page.go_back()
    restored = drawn(page)
    assert (list(restored.traces), restored.scale) == (
        ["train_loss", "train_loss, smoothed"],
        "log",
    )
    assert restored.x == pytest.approx(zoomed.x)
    assert restored.y == pytest.approx(zoomed.y)
    assert page.is_checked("#log")
    assert page.input_value("#smoothing") == "0.9"
    figure_of(page, "loss").locator(".nsewdrag").dblclick()
    assert drawn(page).x[1] > 38
    page.select_option("#axis", "minutes")
    assert drawn(page).axis == "minutes"
    assert drawn(page).x[1] < 5


@pytest.mark.external
def test_smoothing_averages_the_stored_values_and_labels_both_lines(open_page):
    store(train_loss={step: 1 + 10 * (step % 50 == 0) for step in range(50_000)})
    page = open_page()
    page.fill("#smoothing", "0.5")
    chart = drawn(page)
    assert chart.traces["train_loss, smoothed"] == pytest.approx([1.2] * 981, abs=0.011)
    assert max(chart.traces["train_loss"]) == 11
    assert "of 50,000 reports" in chart.remarks
    assert "20,000" in chart.x_labels
    for curve, label in enumerate(["as logged", "the mean of"]):
        page.evaluate(
            f"Plotly.Fx.hover(all('.chart')[0], [{{curveNumber: {curve}, pointNumber: 9}}])"
        )
        page.wait_for_selector(f".hovertext:has-text('{label}')", state="attached")


@pytest.mark.external
def test_outliers_zeros_and_missing_times_are_handled_with_a_remark(open_page):
    store("calm", train_loss=[2, 1, 0.5, 0], learning_rate=[1e-5] * 4)
    store("wild", train_loss=[2, 3, 1e9, 1e19])
    Path("old.log").write_text("Iter 10: Train loss 2.000\nIter 20: Train loss 1.000\n")
    assert main(["import", "old.log"]) == 0
    page = open_page()
    assert drawn(page).y[1] < 4
    assert "1.00e+19 are above the chart" in drawn(page).remarks
    assert drawn(page, "learning_rate").y == pytest.approx([0.5e-5, 1.5e-5])
    page.check("#log")
    page.click(".whole:visible")
    chart = drawn(page)
    assert chart.scale == "log"
    assert chart.y[1] > 1e19
    assert len(chart.y_labels) < 9
    assert "0 or less" in chart.remarks
    page.select_option("#axis", "minutes")
    assert len(drawn(page).traces) == 2
    assert "without timestamps" in drawn(page).remarks
    page.click("#choose-none")
    assert drawn(page).empty
    assert not drawn(page).traces
    page.fill("#filter", "old")
    page.click("#choose-all")
    assert (drawn(page).axis, list(drawn(page).traces)) == ("steps", ["old train_loss"])


@pytest.mark.external
def test_runs_table_filters_sorts_and_selects_among_a_hundred_runs(open_page):
    for number in range(100):
        config = {"rate": 10.0 ** -(number % 5), "kind": "ab"[number % 2]}
        store(f"a-very-long-common-name-{number}-final", config=config, val_loss=[200, number])
    page = open_page()

    def drawn_runs():
        return sorted(name.split()[0] for name in drawn(page).traces if name != "best")

    assert drawn_runs() == [f"…{number}…" for number in range(0, 80, 10)]  # The best config's.
    page.click("#choose-all")
    assert len(set(drawn(page).colours)) == 100
    page.click("#choose-none")
    page.fill("#filter", "kind=b rate=1e-4")
    assert drawn_runs() == []
    page.click(".sort:text('Best val')")
    page.click(".sort:text('Best val')")
    page.locator("#runs tbody tr:visible input").first.check()
    assert drawn_runs() == ["…99…"]
    assert page.locator("#runs tbody tr:visible").count() == 10
    page.fill("#filter", "name-91-")
    page.locator("#runs tbody tr:visible input").check()
    page.fill("#filter", "")
    assert (
        drawn_runs() == ["…91…", "…99…"] == sorted(page.locator("#legend .run").all_inner_texts())
    )
    assert set(drawn(page).colours) == {"rgb(37, 99, 235)", "rgb(224, 114, 11)"}
    (results,) = drawn(page, "best val_loss by rate").traces.values()
    assert sorted(results) == list(range(100))


@pytest.mark.external
def test_sweep_fits_a_dark_phone_screen_and_escapes_hostile_text(open_page):
    make_run("loser", 2)
    make_run(HOSTILE, 1)
    page = open_page(width=375, color_scheme="dark")
    assert HOSTILE in page.inner_text(".lead")
    assert HOSTILE in page.inner_text("#samples")
    assert len(drawn(page).colours) >= 4
    page.evaluate("Plotly.Fx.hover(all('.chart')[0], [{curveNumber: 1, pointNumber: 1}])")
    assert HOSTILE in page.locator(".hovertext").first.text_content()
    assert page.locator("img[src=x], .chart a[*|href]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(16, 19, 23)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(246, 247, 249)"


@pytest.mark.external
def test_gallery_slider_keeps_the_first_and_best_steps_visible(open_page):
    make_run("one", 1)
    page = open_page()
    page.click("summary:text-is('h')")
    for gallery in page.locator(".gallery").all():
        captions = gallery.locator("figure:visible figcaption")
        assert captions.all_inner_texts() == ["step 0", "step 10 ★ best", "step 30"]
        gallery.locator("input").fill("2")
        assert captions.all_inner_texts()[-1] == "step 20"
    assert page.evaluate("document.querySelector('.gallery img').naturalWidth") == 8


def test_large_media_is_limited_but_keeps_the_first_best_and_last_steps():
    rng = np.random.default_rng(0)
    with Reporter() as reporter:
        for step in range(200):
            media = {"noise": Image(rng.random((128, 128, 3))), "text": "<" * 9000}
            reporter.log({"val_loss": abs(step - 77), **media}, step)
    assert main(["html"]) == 0
    page = Path("report.html").read_text()
    assert 7e6 < len(page) < 8e6
    assert "more are in the run" in page
    assert all(page.count(f'data-step="{step}"') == 2 for step in (0, 77, 199))


@pytest.mark.external
def test_weights_path_is_absolute_and_a_shared_page_has_no_private_text(open_page, tiny, tiny_args):
    data = Path("my data").resolve()
    shutil.copytree(tiny / "data", data)
    shutil.copy(data / "train.jsonl", data / "valid.jsonl")
    flags = ["--data", data, "--iters", "2", "--sample-rows", "1", "--sample-prompt", "private"]
    lora(*tiny_args, *flags, "--val-batches", "1", "--sample-max-tokens", "2")
    assert main(["eval", "adapters", "--generate", "--max-tokens", "20", "--examples", "2"]) == 0
    page = open_page()
    sections = page.evaluate("all('section').map(section => section.id)")
    assert sections[:3] == ["overview", "alarms", "task"]
    page.locator("#weights .copy").first.focus()
    page.keyboard.press("Enter")
    page.wait_for_selector(".copy:text('Copied')")
    copied = Path(page.evaluate("navigator.clipboard.readText()"))
    assert copied.is_absolute()
    assert (copied / "adapters.safetensors").exists()

    def find_private_texts():
        text = Path("page.html").read_text().replace(get_plotlyjs(), "")
        parts = (str(tiny.parent), "It says", "private", f">{platform.node()}<")
        return [part in text for part in parts]

    assert all(find_private_texts())
    shared = open_page("--share")
    assert not any(find_private_texts())
    assert "of 2 correct" in shared.inner_text("#verdict")
    assert "val_loss" in drawn(shared).traces
