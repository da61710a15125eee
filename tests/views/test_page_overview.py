"""The HTML page's report, leaderboard, alarms and media."""

import math
import re

import numpy as np
import pytest

from mlx_report import Audio, Histogram, PerExample, Reporter, evaluate, find_runs
from mlx_report.analysis.trials import PAUSE_REASON
from mlx_report.views.run_verdict import describe_run
from tests.support.browsing import drawn
from tests.support.runs import example_losses, store

pytestmark = pytest.mark.external


def read_leaderboard(page):
    """Return each row's value, and whether its bar crosses the leader's line, if it has one."""
    return page.evaluate("""all("div.standing").map(row => {
        const leader = document.querySelector(".point").getBoundingClientRect();
        const line = leader.left + leader.width / 2;
        const bar = row.querySelector(".interval")?.getBoundingClientRect();
        const crosses = bar ? bar.left <= line && line <= bar.right : null;
        return [Number(row.querySelector("b").textContent), crosses];
    })""")


def read_standings(page):
    return page.locator("#runs td.standing").all_inner_texts()


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.usefixtures("_in_a_learned_project")
def test_first_screen_has_the_report_and_gives_the_verdict_once(open_page):
    verdict = evaluate("adapters").verdict
    report = describe_run(find_runs()[0])[0]
    page = open_page()
    rows = page.evaluate("all('.baselines tr').map(row => [...row.cells].map(c => c.textContent))")
    assert rows[1:] == list(map(list, report.table.rows))
    assert page.inner_text("body").count(report.text) == 1
    assert page.inner_text("body").count(report.headline) == 1
    for selector in (".conclusion", ".baselines", ".chart"):
        assert is_on_the_first_screen(page, selector)
    assert "val_answer_loss" in drawn(page).traces
    wrong = round((1 - verdict.base.tuned) * verdict.base.examples)
    assert page.inner_text(".wrong-count").startswith(f"{wrong} of {verdict.base.examples} ")


def test_sweep_recommends_its_leader_and_marks_ties_in_the_table_and_the_plot(open_page):
    noise = np.tile([0.2, -0.2], 20)
    results = {"first": [1] * 40, "close": 1.01 + noise, "far": 1.5 + noise, "wild": [1e6] * 40}
    for width, (name, losses) in enumerate(results.items()):
        store(name, config={"width": width}, examples={10: example_losses(losses)})
    page = open_page()
    assert read_standings(page) == ["leader", "tie", "behind", "behind"]
    assert [crosses for _, crosses in read_leaderboard(page)] == [None, True, False, False]
    named = [name in page.inner_text("#recommendation") for name in results]
    assert named == [True, True, False, False]
    assert "width=0" in page.inner_text("#recommendation")


@pytest.mark.parametrize("examples", [8, 40])
def test_winner_that_only_ties_with_its_base_is_not_recommended(open_page, examples):
    for width, loss in enumerate([0.99, 3]):
        start = example_losses([loss + 0.01] * examples)
        tuned = example_losses(loss + np.tile([0.2, -0.2], examples // 2))
        store(f"run{width}", config={"width": width}, examples={0: start, 10: tuned})
    page = open_page()
    assert read_standings(page) == ["leader", "behind"]
    assert page.locator("#recommendation .bad").count() == 1
    assert page.locator("#verdict .good").count() == 0


def test_stopped_trial_is_plotted_against_the_leader_at_the_same_step(open_page):
    examples = {10: example_losses([2] * 40), 40: example_losses([1] * 40)}
    store("long", config={"iters": 40, "width": 1}, examples=examples)
    examples = {10: example_losses(2.01 + np.tile([0.2, -0.2], 20))}
    store("short", "stopped", {"iters": 40, "width": 2}, examples=examples, reason=PAUSE_REASON)
    page = open_page()
    assert read_standings(page) == ["leader", "tie"]
    assert read_leaderboard(page)[1] == [2.01, True]
    (values,) = drawn(page, "best val_loss up to step 10 by width").traces.values()
    assert sorted(values) == pytest.approx([2, 2.01])


def test_absurd_learning_rate_flattens_no_chart_and_no_name_is_cut_on_a_phone(open_page):
    rates = [1e-5, 2e-5, 3e-4, 1e30]
    for rate in rates:
        config = {"learning_rate": rate, "model_width": 1 / rate}
        store(config=config, val_loss=[3, 1 + min(rate, 1)], learning_rate=[rate] * 2)
    page = open_page(width=375)
    assert drawn(page, "learning_rate").y[1] < 1e-3
    labels = drawn(page, "best val_loss by learning_rate").x_labels
    assert list(map(float, labels)) == rates
    assert "0.0003" in page.inner_text("#standings")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_runs_that_are_selected_by_hand_get_colors_unlike_the_others(open_page, color_scheme):
    for number in range(14):
        store(f"run{number}", config={"width": number}, val_loss=[20, number])
    page = open_page(color_scheme=color_scheme)
    for box in page.locator("#runs tbody input").all()[8:]:
        box.check()
    colors = [list(map(int, re.findall(r"\d+", color))) for color in drawn(page).colours]
    assert len(colors) == 14
    by_rank = colors[::-1]  # The leader is drawn last.
    for index in range(8, 14):
        assert min(math.dist(by_rank[index], other) for other in by_rank[:index]) > 50


def test_sweep_leaderboard_plots_the_mean_of_each_seed_group(open_page):
    for rate, values in {1: [0.005, 0.04, 0.042], 2: [0.018, 0.016, 0.017]}.items():
        for seed, value in enumerate(values):
            config = {"rate": rate, "seed": seed}
            examples = {10: example_losses([value] * 40)}
            store(f"r{rate}s{seed}", config=config, examples=examples)
    page = open_page()
    assert read_leaderboard(page) == [[0.017, None], [0.029, True]]
    assert "rate=2" in page.inner_text(".lead")


def test_monitored_metric_is_charted_first_and_is_not_rounded_up_to_one(open_page):
    with Reporter(monitor="val_acc") as reporter:
        for step, wrong in enumerate([9000, 1]):
            is_right = np.arange(25_000) >= wrong
            reporter.log({"train_loss": 1, "val_acc": PerExample(is_right)}, step)
    page = open_page()
    assert page.locator("[data-chart] b").all_inner_texts()[:2] == ["acc", "loss"]
    assert page.locator(".only-key").all_inner_texts() == ["val_acc", "train_loss"]
    assert page.locator(".baselines td.n:nth-child(2)").all_inner_texts() == ["0.99996", "0.64"]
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
