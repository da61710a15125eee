import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from mlx_report.cli import main
from tests.support.processes import environment

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def window():
    """The `chromium` on the path, the one that CHROMIUM names, or else Playwright's own."""
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        plain = environment(LD_PRELOAD=None)  # A browser has its own allocator.
        browser = playwright.chromium.launch(executable_path=path, args=QUIET, env=plain)
        # Each test opens a tab in this one window, since a new window takes seconds.
        clipboard = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(permissions=clipboard, has_touch=True)
        context.new_page()  # The window would close with its last tab.
        yield context


@pytest.fixture
def open_page(window):
    problems, pages = [], []

    def open_it(*flags, width=1280, color_scheme="light", path=None):
        assert path or main(["html", "-o", "page.html", *flags]) == 0
        page, url = window.new_page(), Path(path or "page.html").resolve().as_uri()
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=color_scheme)
        pages.append(page)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url != url and problems.append(request.url))
        page.goto(url)
        return page

    yield open_it
    for page in pages:
        page.close()
    assert problems == []
