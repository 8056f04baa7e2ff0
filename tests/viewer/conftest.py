from functools import cache, partial

import pytest
lazy from playwright import sync_api

from helpers.browsers import launch_browser

_TIMEOUT_MS = 15_000


@pytest.fixture(scope="session")
def get_browser():
    """A function that launches the named browser on its first call."""
    sync_api.expect.set_options(timeout=_TIMEOUT_MS)
    with sync_api.sync_playwright() as playwright:
        yield cache(partial(launch_browser, playwright))


@pytest.fixture
def browser_name():
    """`EVERY_BROWSER` overrides it."""
    return "chromium"


@pytest.fixture
def page(get_browser, browser_name):
    """A page on which any script error or blocked load fails the test."""
    page, errors = get_browser(browser_name).new_page(viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(_TIMEOUT_MS)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda note: "Failed to load" in note.text or errors.append(note.text))
    yield page
    page.close()
    assert errors == []
