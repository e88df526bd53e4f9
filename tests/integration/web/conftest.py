import contextlib
import functools

import pytest
from playwright.sync_api import expect

from tests.support.browser import UiServer, launch_chromium
from tests.support.nodes import TIMEOUT_SECONDS

_shared_resources = contextlib.ExitStack()


@functools.cache
def _get_shared_browser():
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    _shared_resources.callback(_get_shared_browser.cache_clear)
    return _shared_resources.enter_context(launch_chromium())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Share one browser between consecutive tests. Its event loop would break an async test."""
    try:
        return (yield)
    finally:
        if "browser" not in getattr(nextitem, "fixturenames", ()):
            _shared_resources.close()


@pytest.fixture
def browser():
    return _get_shared_browser()


@pytest.fixture
def open_page(browser):
    """`open_page(node)` returns its live page. Script errors and foreign requests fail the test."""
    violations = []
    context = browser.new_context(viewport={"width": 1280, "height": 800})

    def record_policy_violation(message):
        if "Content Security" in message.text:
            violations.append(message.text)

    def open_node_page(node, *args, env=None):
        server, page = UiServer(node, "--no-browser", *args, env=env), context.new_page()
        page.on("pageerror", lambda error: violations.append(error.stack))
        page.on("console", record_policy_violation)
        page.on(
            "request",
            lambda request: request.url.startswith(server.origin) or violations.append(request.url),
        )
        page.goto(server.url)
        expect(page.locator("#scope")).to_contain_text(node.name)
        page.server = server
        return page

    yield open_node_page
    context.close()
    assert not violations
