"""The HTML page's leaderboard plot, alarms, task section and media."""

import math

import numpy as np
import pytest

from mlx_report import Audio, Histogram, PerExample, Reporter, evaluate
from tests.support.browsing import drawn
from tests.support.runs import example_losses, store


def read_leaderboard(page):
    """Return, for each axis, the drawn values of its points and the ends of its error bars."""
    drawn(page, page.locator("[data-chart] b").first.inner_text())
    return page.evaluate("""all(".axis").map(axis => ({
        points: axis._fullData.filter(t => t.marker?.size === 11).map(t => t.x[0]),
        bars: axis._fullData.filter(t => t.mode === "lines").map(t => t.x),
    }))""")


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.usefixtures("_in_a_learned_project")
def test_first_screen_plots_the_task_verdict(open_page):
    verdict = evaluate("adapters").verdict
    page = open_page()
    (axis,) = read_leaderboard(page)
    tuned = verdict.base.tuned
    assert axis["points"] == pytest.approx(
        [tuned, *(baseline.value for baseline in verdict.controls)]
    )
    for baseline, (low, high) in zip(verdict.controls, axis["bars"][1:], strict=True):
        assert (low <= tuned <= high) == (baseline.outcome == "tie")
    for selector in (".lead", "#standings", ".chart"):
        assert is_on_the_first_screen(page, selector)
    assert "val_answer_loss" in drawn(page).traces
    wrong = round((1 - tuned) * verdict.base.examples)
    assert page.inner_text(".wrong-count").startswith(f"{wrong} of {verdict.base.examples} ")


def test_sweep_leaderboard_plots_the_mean_of_each_seed_group(open_page):
    for rate, values in {1: [0.005, 0.04, 0.042], 2: [0.018, 0.016, 0.017]}.items():
        for seed, value in enumerate(values):
            config = {"rate": rate, "seed": seed}
            examples = {10: example_losses([value] * 40)}
            store(f"r{rate}s{seed}", config=config, examples=examples)
    page = open_page()
    (axis,) = read_leaderboard(page)
    assert axis["points"] == pytest.approx([0.017, 0.029])
    assert axis["bars"][1][0] < 0.017
    assert "rate=2" in page.inner_text(".lead")


def test_monitored_metric_is_charted_first_and_is_not_rounded_up_to_one(open_page):
    with Reporter(monitor="val_acc") as reporter:
        for step, wrong in enumerate([9000, 1]):
            is_right = np.arange(25_000) >= wrong
            reporter.log({"train_loss": 1, "val_acc": PerExample(is_right)}, step)
    page = open_page()
    assert page.locator("[data-chart] b").all_inner_texts()[:2] == ["acc", "loss"]
    assert read_leaderboard(page)[0]["points"] == pytest.approx([0.99996, 0.64])
    assert "0.99996" in page.text_content(".axis")
    assert "0.99996" in page.inner_text("#metrics")


def test_runs_table_marks_divergence_lists_every_setting_and_hints_at_scrolling(open_page):
    for name, last in {"calm": 0.5, "wild": 1e6}.items():
        config = {f"a_long_setting_{index}": f"{name}{index}" for index in range(12)}
        store(name, config=config, train_loss=[2, 1, 0.8, last], val_loss=[2, 1, last])
    page = open_page()
    rows = page.locator("#runs tbody tr")
    assert [row.locator(".alarming").count() for row in rows.all()] == [0, 1]
    assert "wild11" in rows.last.inner_text()
    assert "→" in page.locator("#runs .more:visible").inner_text()
    page.set_viewport_size({"width": 375, "height": 720})
    page.evaluate("byId('runs').querySelector('.scroll').scrollLeft = 1e4")
    page.wait_for_selector("#runs .more:not(:has-text('→'))")


def test_empty_chart_explains_why_it_is_empty(open_page):
    store("one", train_loss=[2, 1], val_loss=[2, 1], odd=[math.nan] * 2)
    store("two", train_loss=[2, 1], val_loss=[3, 2], own=[1, 2])
    page = open_page()
    page.locator("#runs tbody input").last.uncheck()
    assert drawn(page).empty == ""
    for key in page.locator(".key").all():
        key.click()
    reasons = {drawn(page, title).empty for title in ("loss", "odd", "own")}
    assert len(reasons - {""}) == 3


def test_histograms_share_an_axis(open_page):
    with Reporter() as reporter:
        for step, start in enumerate([0, 3]):
            reporter.log({"weights": Histogram(np.linspace(start, start + 1, 99))}, step)
    ends = open_page().evaluate(
        "all('.strip path').map(path => path.getBBox()).map(box => [box.x, box.x + box.width])"
    )
    assert ends == [[0, 250], [750, 1000]]


@pytest.mark.parametrize(
    ("control", "key"), [(".gallery summary", "Enter"), (".gallery input", "ArrowLeft")]
)
def test_audio_stops_when_its_player_is_hidden(open_page, control, key):
    with Reporter() as reporter:
        for step in range(3):
            reporter.log({"heard": Audio(np.zeros(160_000), 8000)}, step)
    page = open_page()
    page.click("h1")
    page.evaluate("all('audio').at(-1).play()")
    assert not page.evaluate("all('audio').at(-1).paused")
    page.locator(control).press(key)
    page.wait_for_function("() => all('audio').at(-1).paused")
