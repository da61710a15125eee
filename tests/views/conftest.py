"""Fixtures that open the HTML page in a real Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from mlx_report.cli import main
from tests.support.processes import environment

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser_context():
    """Launch the browser that CHROMIUM names, else `chromium` on the path, else Playwright's."""
    from playwright.sync_api import sync_playwright  # `make test` does not install it.

    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        env = environment(LD_PRELOAD=None)  # A browser has its own allocator.
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS, env=env)
        # Each test opens a tab in this one window, since a new window takes seconds.
        clipboard = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(permissions=clipboard, has_touch=True)
        context.new_page()  # The window would close with its last tab.
        yield context


@pytest.fixture
def open_page(browser_context):
    """Provide a function that runs `html` with flags, or takes a `path`, and opens the page.

    The test fails on any console error, script error, dialog or request for another URL.
    """
    problems = []
    pages = []

    def record_console_error(message):
        if message.type == "error":
            problems.append(message.text)

    def open_in_new_tab(*flags, width=1280, color_scheme="light", path=None):
        if path is None:
            path = "page.html"
            assert main(["html", "-o", path, *flags]) == 0
        url = Path(path).resolve().as_uri()

        def record_other_request(request):
            stamp = url.replace("report.html", "report.js?")  # A run's own page checks this.
            if not request.url.startswith((url, stamp)):
                problems.append(request.url)

        page = browser_context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=color_scheme)
        pages.append(page)
        page.on("console", record_console_error)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", record_other_request)
        page.goto(url)
        return page

    yield open_in_new_tab
    for page in pages:
        page.close()
    assert problems == []
