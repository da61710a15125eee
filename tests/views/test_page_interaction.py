"""Keyboard, touch and automatic reloading of the HTML page, in Chromium and in WebKit."""

import re
import signal
from pathlib import Path

import pytest

from mlx_report import Reporter, find_runs
from mlx_report.callbacks.delivery import live_page
from mlx_report.cli import main
from mlx_report.views.page import write_run_page
from tests.support.browsing import drawn, figure_of, make_run, zoom_in
from tests.support.processes import after_step, lora, python, start_lora, wait_for
from tests.support.runs import store
from tests.support.webkit import webkit


def x_span(chart):
    return chart.x[1] - chart.x[0]


def toolbar_button(page, title):
    return figure_of(page, "loss").locator(f".modebar-btn[data-title={title!r}]")


@pytest.mark.external
def test_keyboard_zooms_and_selects_points(open_page):
    store(train_loss={step: 100 - step for step in range(1, 81)}, val_loss={1: 7, 80: 5})
    page = open_page()
    unzoomed = drawn(page)
    chart = figure_of(page, "loss").locator(".chart")
    for key in ["ArrowRight"] * 3 + ["+", "+"]:
        chart.press(key)
    zoomed = drawn(page)
    assert "step 3: 97" in zoomed.reading
    assert x_span(zoomed) == pytest.approx(x_span(unzoomed) / 4)
    for _ in range(30):
        chart.press("ArrowRight")
    assert "step 33: 67" in drawn(page).reading
    assert drawn(page).x[1] > 33
    chart.press("0")
    chart.press("ArrowUp")
    assert drawn(page).x == unzoomed.x
    assert "val_loss, step 1: 7" in drawn(page).reading


@pytest.mark.external
def test_touch_zooms_and_selects_points_on_a_phone(open_page):
    store(train_loss={step: 100 - step for step in range(1, 10)})
    page = open_page(width=375)
    unzoomed = drawn(page)
    box = figure_of(page, "loss").locator(".nsewdrag").bounding_box()
    x = box["x"] + box["width"] / 2
    y = box["y"] + box["height"] / 2
    page.touchscreen.tap(x, y)
    assert "step 5: 95" in drawn(page).reading
    screen = page.context.new_cdp_session(page)
    for kind, gaps in [("Start", (-20, 20)), ("Move", (-40, 40)), ("Move", (-80, 80)), ("End", ())]:
        fingers = [{"x": x + gap, "y": y} for gap in gaps]
        screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
    pinched = drawn(page)
    assert x_span(pinched) == pytest.approx(x_span(unzoomed) / 4, rel=0.02)
    toolbar_button(page, "Pan").tap()
    box = figure_of(page, "loss").locator(".nsewdrag").bounding_box()
    y = box["y"] + box["height"] / 2
    for kind, gaps in [("Start", [0]), ("Move", [-40]), ("Move", [-80]), ("End", [])]:
        fingers = [{"x": x + gap, "y": y} for gap in gaps]
        screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
    page.wait_for_function("start => state.zoom.loss.x[0] > start", arg=pinched.x[0] + 0.1)
    assert x_span(drawn(page)) == pytest.approx(x_span(pinched))
    toolbar_button(page, "Reset").tap()
    assert drawn(page).x == unzoomed.x


@pytest.mark.external
def test_toolbar_stays_in_place_and_keeps_the_y_range_and_the_focus(open_page):
    store(train_loss={step: 100 - step for step in range(1, 81)})
    page = open_page(width=375)
    unzoomed = drawn(page)
    place = toolbar_button(page, "Zoom in").bounding_box()
    for _ in range(2):
        page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    assert x_span(drawn(page)) == pytest.approx(x_span(unzoomed) / 4)

    zoom_in(page)
    dragged = drawn(page)
    toolbar_button(page, "Zoom in").click()
    assert x_span(drawn(page)) == pytest.approx(x_span(dragged) / 2)
    assert drawn(page).y == pytest.approx(dragged.y)

    toolbar_button(page, "Reset").press("Enter")
    assert (drawn(page).x, drawn(page).y) == (unzoomed.x, unzoomed.y)
    assert toolbar_button(page, "Reset").evaluate("button => button === document.activeElement")


@pytest.mark.external
def test_label_of_a_tapped_point_follows_it_through_a_zoom(open_page):
    store(train_loss={step: 100 - step for step in range(1, 10)})
    page = open_page()
    box = figure_of(page, "loss").locator(".nsewdrag").bounding_box()
    page.touchscreen.tap(box["x"] + 0.62 * box["width"], box["y"] + 0.62 * box["height"])
    assert "step 6: 94" in drawn(page).reading
    page.evaluate("showRange(all('[data-chart]')[0], 5, 9)")
    page.wait_for_function("""() => {
        const left = document.querySelector(".hovertext")?.transform.baseVal[0].matrix.e;
        const {xaxis} = all(".chart")[0]._fullLayout;
        return Math.abs(left - xaxis._offset - xaxis.d2p(6)) < 3;
    }""")
    page.evaluate("showRange(all('[data-chart]')[0], 1, 3)")
    page.wait_for_selector(".hovertext", state="detached")
    assert drawn(page).reading == ""


@pytest.mark.external
def test_switching_to_minutes_keeps_the_zoom_and_the_step_in_hover_text(open_page):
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


@pytest.mark.external
@pytest.mark.parametrize("screen", [1280, 375])
def test_focused_element_is_never_under_a_sticky_bar(open_page, screen):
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


@pytest.mark.external
def test_open_tab_reloads_a_live_run_and_keeps_its_state(open_page):
    with Reporter(config={"iters": 200}) as reporter:
        for step in range(50):
            reporter.log({"train_loss": 100 - step}, step)
        write_run_page(reporter.path, follow=1)
        page = open_page(path=reporter.path / "report.html")
        zoom_in(page)
        page.check("#log")
        page.click("#settings summary")
        figure_of(page, "loss").locator(".chart").press("ArrowRight")
        page.evaluate("""() => {
            getSelection().selectAllChildren(document.querySelector("#settings th"));
        }""")
        before = drawn(page)
        top = page.evaluate("scrollY")
        reporter.log({"train_loss": 1, "val_acc": 0.1}, 50)
        reporter.log({"val_acc": 0.5}, 51)
        write_run_page(reporter.path, follow=1)
        page.wait_for_selector("[data-chart] b:text-is('acc')")
        after = drawn(page)
        assert (after.x, after.scale, len(after.traces["train_loss"])) == (before.x, "log", 51)
        assert page.evaluate("[all('details')[0].open, scrollY]") == [True, top]
        assert page.evaluate("getSelection().toString().trim()") == "iters"
        assert after.reading == before.reading != ""
    write_run_page(reporter.path, follow=1)
    page.wait_for_selector(".status.finished")
    assert page.evaluate("data.follow") is None


@pytest.mark.external
@pytest.mark.parametrize("follow", [60, None], ids=["live", "snapshot"])
def test_page_stops_showing_the_run_as_running_within_two_minutes(open_page, follow):
    with Reporter(config={"iters": 200}) as reporter:
        for step in (1, 2):
            reporter.log({"train_loss": 1}, step)
        write_run_page(reporter.path, follow=follow)
        page = open_page(path=reporter.path / "report.html" if follow else None)
    assert "left" in page.inner_text("#overview")
    assert page.is_hidden("#stale")
    page.evaluate("const now = Date.now; Date.now = () => now() + 121_000; 0")
    page.wait_for_selector(".status.running", state="detached")
    assert "left" not in page.inner_text("#overview")
    assert page.is_visible("#stale")
    assert "2 minutes" in page.inner_text("#age")


@pytest.mark.external
def test_open_tab_follows_a_resume_and_keeps_its_place_in_a_table(open_page):
    with Reporter() as reporter:
        reporter.log({f"a_metric_with_a_name_that_is_wider_than_a_phone_screen_{'x' * 40}": 1}, 1)
    write_run_page(reporter.path)
    page = open_page(path=reporter.path / "report.html", width=375)
    table = "document.querySelector('#metrics .scroll')"
    assert page.evaluate(f"{table}.scrollLeft = 50; {table}.scrollLeft") == 50
    with Reporter().start(resume=find_runs()[0].id) as resumed:
        resumed.log({"train_loss": 1}, 2)
        write_run_page(resumed.path, follow=10)
        page.wait_for_selector(".status.running")
        page.wait_for_load_state()
    assert page.evaluate(f"{table}.scrollLeft") == 50


def read_status(path):
    """Return the run status that a page shows, or None if there is no page yet."""
    if not path.exists():
        return None
    match = re.search(r'class="status (\w+)', path.read_text())
    return match[1] if match else None


def test_launcher_keeps_its_page_up_to_date(tiny_args):
    setup = f"import {live_page.__name__} as live; live.MIN_REFRESH_SECONDS = 0.2"
    job = start_lora(*tiny_args, "--iters", "100000", setup=setup)
    wait_for(lambda: any(read_status(path) == "running" for path in Path().rglob("report.html")))
    job.signal(signal.SIGTERM)
    job.wait(None)
    assert read_status(find_runs()[0].path / "report.html") == "interrupted"


def test_launcher_names_its_page_before_the_first_step(tiny_args):
    check = after_step(1, "print('pages:', len(__import__('glob').glob('*/runs/*/report.html')))")
    output = lora(*tiny_args, "--iters", "2", setup=check).output
    assert str((find_runs()[0].path / "report.html").resolve()) in output.partition("pages: 1")[0]
    assert "pages: 1" in output


def test_page_is_rewritten_even_if_nothing_is_reported(monkeypatch):
    monkeypatch.setattr(live_page, "MIN_REFRESH_SECONDS", 0.01)
    intervals = []
    page = live_page.LivePage(store(train_loss=[1]).path, lambda _, wait: intervals.append(wait))
    wait_for(lambda: len(intervals) > 2)
    page.close(write_final=True)
    assert intervals[-1] is None


def test_short_loop_with_a_companion_gets_a_page():
    with Reporter(companion=True) as reporter:
        reporter.log({"train_loss": 1}, 1)
    assert read_status(reporter.path / "report.html") == "finished"


@pytest.mark.slow
def test_companion_process_keeps_the_page_up_to_date():
    with Reporter(companion=True) as reporter:
        reporter.log({"train_loss": 1}, 1)
        wait_for(lambda: read_status(reporter.path / "report.html") == "running")
    assert read_status(reporter.path / "report.html") == "finished"


def test_forked_worker_does_not_inherit_the_folder_lock():
    code = """
        import os, pathlib
        from mlx_report.utils.files import lock_folder
        read_end, write_end = os.pipe()
        with lock_folder(pathlib.Path()):
            if not os.fork():
                os.close(write_end)
                os.read(read_end, 1)  # Wait for the parent to exit.
                os._exit(0)
        with lock_folder(pathlib.Path(), wait=False):
            print("free")
    """
    assert python(code).stdout == "free\n"


@pytest.mark.external
def test_controls_keyboard_and_touch_work_in_webkit():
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
            const points = document.querySelectorAll("#standings .point").length;
            return [widths, document.querySelector(".remarks output").textContent, points];
        """)
        assert [width / widths[0] for width in widths] == pytest.approx([1, 0.5, 1])
        assert "step 30: 22" in reading
        assert points == 2


@pytest.mark.external
def test_open_tab_reloads_a_live_run_in_webkit():
    with Reporter() as reporter:
        for step in range(9):
            reporter.log({"train_loss": 9 - step}, step)
        write_run_page(reporter.path, follow=2)
        read_chart = "const chart = document.querySelector('.chart');"
        read_chart += "return [chart?.data?.[0].x.length, chart?.layout?.xaxis.range]"
        with webkit((reporter.path / "report.html").resolve().as_uri()) as evaluate:
            evaluate("document.querySelector('[data-title=\"Zoom in\"]').click()")
            _, zoomed = evaluate(read_chart)
            reporter.log({"train_loss": 0}, 9)
            write_run_page(reporter.path)
            wait_for(lambda: evaluate(read_chart) == [10, zoomed])
            assert zoomed[0] > 1
