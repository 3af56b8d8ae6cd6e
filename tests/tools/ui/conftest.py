import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import support

QUIET = ("background-networking", "component-update", "sync", "quic")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)

    # Playwright runs an event loop in this thread, so it must end with these tests.
    with sync_playwright() as playwright:
        flags = [*(f"--disable-{name}" for name in QUIET), "--no-first-run"]
        yield playwright.chromium.launch(
            executable_path=program, args=flags, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    """No test may leave an error in its console, or ask for anything from another host."""
    context = browser.new_context(viewport={"width": 1400, "height": 900})
    page, faults = context.new_page(), []
    own = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.set_default_timeout(120_000)
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def dashboard():
    @contextmanager
    def serving(folder):
        command = [sys.executable, "-m", "callgrove", "ui", folder, "--port=0"]
        env = os.environ | {"PYTHONPATH": str(support.ROOT / "tests")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
            try:
                yield server.stdout.readline().strip(), server
            finally:
                server.kill()

    return serving
