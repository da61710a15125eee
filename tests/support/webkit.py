"""Safari's engine: Debian's build through WebDriver, or Playwright's on a Mac."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import environment, wait_for


@contextlib.contextmanager
def webkit(url):
    """Yield a function that runs a script's body in the page, and returns its result."""
    with (_playwrights if sys.platform == "darwin" else _debians)(url) as evaluate:
        yield evaluate


@contextlib.contextmanager
def _playwrights(url):
    from playwright.sync_api import sync_playwright

    def drive(playwright):
        page = playwright.webkit.launch().new_page()
        page.goto(url)
        return page

    # Playwright allows one instance in a thread, and the Chromium tests have the main one.
    with ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(sync_playwright().start).result()
        try:
            page = thread.submit(drive, playwright).result()
            yield lambda body: thread.submit(page.evaluate, f"() => {{{body}}}").result()
        finally:
            thread.submit(playwright.stop).result()


@contextlib.contextmanager
def _debians(url):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path, body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)["value"]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["xvfb-run", "--auto-servernum", "WebKitWebDriver", f"--port={port}"]
    # A browser has its own allocator, and here no graphics card.
    plain = environment(LD_PRELOAD=None, WEBKIT_DISABLE_COMPOSITING_MODE=1)
    with subprocess.Popen(command, env=plain, start_new_session=True) as driver:
        try:
            wait_for(is_listening)
            session = f"/session/{post('/session', {'capabilities': {}})['sessionId']}"
            post(f"{session}/url", {"url": url})
            yield lambda body: post(f"{session}/execute/sync", {"script": body, "args": []})
        finally:
            os.killpg(driver.pid, signal.SIGTERM)
