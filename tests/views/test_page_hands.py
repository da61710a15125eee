"""Zooming, reading and following the page by touch and keyboard, in Chromium and in WebKit."""

import re
import signal
from pathlib import Path

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.callbacks.delivery import live_page
from mlx_report.cli import main
from mlx_report.views.page import write_run_page
from tests.support.browsing import drawn, figure_of, make_run, zoom_in
from tests.support.processes import python, start_lora, wait_for
from tests.support.runs import store
from tests.support.webkit import webkit


def width(chart):
    return chart.x[1] - chart.x[0]


def test_keys_zoom_and_read_points(open_page):
    store(train_loss={step: 100 - step for step in range(1, 81)}, val_loss={1: 7, 80: 5})
    page = open_page()
    whole, chart = drawn(page), figure_of(page, "loss").locator(".chart")
    for key in ["ArrowRight"] * 3 + ["+", "+"]:
        chart.press(key)
    zoomed = drawn(page)
    assert "step 3: 97" in zoomed.reading and width(zoomed) == pytest.approx(width(whole) / 4)
    for _ in range(30):
        chart.press("ArrowRight")
    assert "step 33: 67" in drawn(page).reading and drawn(page).x[1] > 33
    chart.press("0")
    chart.press("ArrowUp")
    assert drawn(page).x == whole.x and "val_loss, step 1: 7" in drawn(page).reading


def test_fingers_zoom_and_read_points_on_a_phone(open_page):
    store(train_loss={step: 100 - step for step in range(1, 10)})
    page = open_page(width=375)
    whole, box = drawn(page), figure_of(page, "loss").locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.touchscreen.tap(x, y)
    assert "step 5: 95" in drawn(page).reading
    screen = page.context.new_cdp_session(page)
    for kind, gaps in [("Start", (-20, 20)), ("Move", (-40, 40)), ("Move", (-80, 80)), ("End", ())]:
        fingers = [{"x": x + gap, "y": y} for gap in gaps]
        screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
    pinched = drawn(page)
    assert width(pinched) == pytest.approx(width(whole) / 4, rel=0.02)
    page.tap("[data-action=right]")
    assert drawn(page).x[0] == pytest.approx(pinched.x[0] + width(pinched) / 2)
    page.tap("[data-action='0']")
    assert drawn(page).x == whole.x


def test_a_change_of_axis_keeps_the_stretch_and_a_hover_keeps_the_step(open_page):
    samples = {second: {"free_memory": 1 + second} for second in (0, 300)}
    store(train_loss={step: 700 - step for step in range(601)}, samples=samples)  # one a second
    page = open_page()
    zoom_in(page)
    by_step = drawn(page)
    page.select_option("#axis", "minutes")
    by_time = drawn(page)
    assert [60 * end for end in by_time.x] == pytest.approx(by_step.x, abs=1)
    assert by_time.y == pytest.approx(by_step.y)
    texts = page.evaluate("all('.chart').map(chart => chart.data[0].text.at(-1))")
    assert [int(re.search(r"step (\d+)", text)[1]) for text in texts] == [
        600,
        pytest.approx(300, abs=1),
    ]
    page.select_option("#axis", "steps")
    assert drawn(page).x == by_step.x


@pytest.mark.parametrize("screen", [1280, 375])
def test_the_focus_is_never_under_a_bar(open_page, screen):
    for number in range(14):
        store(f"run{number}", train_loss=[2, 1], val_loss=[3, number], a=[1, 2], b=[1, 2])
    page = open_page(width=screen)
    drawn(page)
    page.locator("summary:visible").last.focus()
    for _ in range(50):
        page.keyboard.press("Shift+Tab")
        hidden = page.evaluate("""async () => {
            await new Promise(requestAnimationFrame);
            const focused = document.activeElement, box = focused.getBoundingClientRect();
            const y = Math.min(Math.max(box.top + box.height / 2, 1), innerHeight - 1);
            const onTop = document.elementFromPoint(box.left + 3, y);
            const bar = onTop?.closest("#legend, #controls, thead");
            return bar && !bar.contains(focused) ? focused.outerHTML : null;
        }""")
        assert hidden is None


def test_an_open_tab_follows_a_live_run_and_keeps_its_choices(open_page):
    with Reporter(config={"iters": 200}) as reporter:
        for step in range(50):
            reporter.log({"train_loss": 100 - step}, step)
        write_run_page(reporter.path, follow=1)
        page = open_page(path=reporter.path / "report.html")
        zoom_in(page)
        page.check("#log")
        page.click("#settings summary")
        before, top = drawn(page), page.evaluate("scrollY")
        reporter.log({"train_loss": 1, "val_acc": 0.1}, 50)
        reporter.log({"val_acc": 0.5}, 51)
        write_run_page(reporter.path, follow=1)
        page.wait_for_selector("[data-chart] b:text-is('acc')")
        after = drawn(page)
        assert (after.x, after.scale, len(after.traces["train_loss"])) == (before.x, "log", 51)
        assert page.evaluate("[all('details')[0].open, scrollY]") == [True, top]
    write_run_page(reporter.path, follow=1)
    page.wait_for_selector(".status.finished")
    assert page.evaluate("data.follow") is None


def test_the_page_of_a_run_that_fell_silent_stops_saying_that_it_runs(open_page):
    with Reporter(config={"iters": 200}) as reporter:
        for step in (1, 2):
            reporter.log({"train_loss": 1}, step)
        write_run_page(reporter.path, follow=60)
    page = open_page(path=reporter.path / "report.html")
    assert "left" in page.inner_text("#overview")
    page.evaluate("data.written -= 3600")
    page.wait_for_selector(".status.running", state="detached")
    assert "left" not in page.inner_text("#overview")


def says(path):
    found = path.exists() and re.search(r'class="status (\w+)', path.read_text())
    return found and found[1]


def test_a_launcher_keeps_its_page_current(tiny_args):
    setup = f"import {live_page.__name__} as live; live.MIN_REFRESH_SECONDS = 0.2"
    job = start_lora(*tiny_args, "--iters", "100000", setup=setup)
    wait_for(lambda: [each for each in Path().rglob("report.html") if says(each) == "running"])
    job.signal(signal.SIGTERM)
    job.wait(None)
    assert says(find_runs()[0].path / "report.html") == "interrupted"


def test_a_companion_keeps_the_page_current(inbox):
    with Reporter(notify=inbox.target) as reporter:
        reporter.log({"train_loss": 1}, 1)
        wait_for(lambda: says(reporter.path / "report.html") == "running")
    assert says(reporter.path / "report.html") == "finished"


def test_a_worker_that_is_forked_while_the_page_is_written_does_not_hold_it():
    code = """
        import os, pathlib
        from mlx_report.utils.files import locked
        ended, ending = os.pipe()
        with locked(pathlib.Path()):
            if not os.fork():
                os.close(ending), os.read(ended, 1), os._exit(0)
        with locked(pathlib.Path(), wait=False):
            print("free")
    """
    assert python(code).stdout == "free\n"


def test_in_webkit():
    make_run("one", 1)
    make_run("two", 2)
    assert main(["html"]) == 0
    with webkit(Path("report.html").resolve().as_uri()) as evaluate:
        evaluate("""
            const slider = document.getElementById("smoothing");
            slider.value = 0.9;
            slider.dispatchEvent(new Event("input"));
            for (const control of ["#log", ".key", "#runs tbody input"]) {
                document.querySelector(control).click();
            }
        """)
        wait_for(lambda: evaluate("return document.body.getAttribute('aria-busy') === 'false'"))
        assert evaluate("""
            const chart = document.querySelector(".chart"), line = chart.querySelector(".js-line");
            return [chart._fullLayout.yaxis.type, chart.data[0].name, line.getBBox().width > 100];
        """) == ["log", "two val_loss", True]
        # This build has no touch screen, so the events are made by hand.
        widths, reading, points = evaluate("""
            const chart = document.querySelector(".chart"), widths = [];
            const note = () => widths.push(chart._fullLayout.xaxis.range.reduce((a, b) => b - a));
            const box = chart.querySelector(".nsewdrag").getBoundingClientRect();
            const touch = (kind, ...gaps) => {
                const touches = gaps.map(gap => ({clientX: box.x + 50 + gap, clientY: box.y}));
                chart.dispatchEvent(Object.assign(new Event(`touch${kind}`), {touches}));
            };
            note();
            touch("start", -10, 10), touch("move", -20, 20), touch("end"), note();
            chart.dispatchEvent(new KeyboardEvent("keydown", {key: "0"})), note();
            touch("start", box.width - 50), touch("end");
            const points = document.querySelectorAll(".axis .point").length;
            return [widths, document.querySelector(".zoom output").textContent, points];
        """)
        assert [each / widths[0] for each in widths] == pytest.approx([1, 0.5, 1])
        assert "step 30: 22" in reading and points == 2


def test_an_open_tab_follows_in_webkit_too():
    with Reporter() as reporter:
        for step in range(9):
            reporter.log({"train_loss": 9 - step}, step)
        write_run_page(reporter.path, follow=2)
        look = "const chart = document.querySelector('.chart');"
        look += "return [chart?.data?.[0].x.length, chart?.layout?.xaxis.range]"
        with webkit((reporter.path / "report.html").resolve().as_uri()) as evaluate:
            evaluate("document.querySelector('[data-action=\"+\"]').click()")
            _, zoomed = evaluate(look)
            reporter.log({"train_loss": 0}, 9)
            write_run_page(reporter.path)
            wait_for(lambda: evaluate(look) == [10, zoomed])
            assert zoomed[0] > 1
