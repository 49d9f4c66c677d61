import shutil
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from headrace.engine.worker.runner import Runner
from tests.app.live import LiveServer
from tests.web.visitor import KEY, Visitor

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def server(tiny_llama):
    with LiveServer(tiny_llama, served_model_name="tiny", api_key=KEY) as server:
        yield server


# Not for the session: while Playwright is open, its event loop keeps async tests from running.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if path is None:
        pytest.skip("the playground's tests need chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, server):
    """Opens the playground in a fresh profile: `visit(key=None, color_scheme="dark")`."""
    visitors = []
    with ExitStack() as contexts:

        def open_page(key=KEY, **options):
            context = contexts.enter_context(browser.new_context(**options))
            visitors.append(Visitor(context.new_page(), server.url, key))
            return visitors[-1]

        yield open_page
    for visitor in visitors:
        assert visitor.faults == []
        assert all(url.startswith(f"{server.url}/") for url in visitor.urls)


@pytest.fixture
def steps(server, monkeypatch):
    """A semaphore that the engine must take for each step, so that a reply can be held midway."""
    permits, advance = threading.Semaphore(0), Runner.advance

    def rationed(runner, step):
        if step is not None:
            permits.acquire()
        return advance(runner, step)

    monkeypatch.setattr(Runner, "advance", rationed)
    yield permits
    permits.release(10_000)
    server.wait_idle()
