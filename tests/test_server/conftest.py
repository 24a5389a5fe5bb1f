from contextlib import ExitStack
from unittest.mock import Mock

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.test_server.harness import DESKTOP, TIMEOUT_SECONDS, find_program, run_server

CHROMIUM_FLAGS = [
    '--disable-gpu',
    '--disable-quic',
    '--disable-background-networking',
    '--disable-component-update',
    '--disable-sync',
]


@pytest.fixture(scope='module')
def client(inferencer):
    with run_server(inferencer) as client:
        yield client


@pytest.fixture
def image_path(sample_images):
    return sample_images / 'officer.jpg'


@pytest.fixture
def look_spy(inferencer, monkeypatch):
    monkeypatch.setattr(inferencer, 'look', Mock(wraps=inferencer.look))
    return inferencer.look


# Playwright runs an event loop in this thread, so it must stop before other modules' tests.
@pytest.fixture(scope='module')
def browser():
    path = find_program('chromium', 'google-chrome')
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser, client):
    """Opens the page. The test fails on a script error or a request to another host."""
    errors = []

    def open_page(viewport=DESKTOP, url=None, **options):
        url = url or str(client.base_url)
        page = stack.enter_context(browser.new_page(base_url=url, viewport=viewport, **options))
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        local_prefixes = url, 'data:', 'blob:'
        page.on('pageerror', errors.append)
        page.on('request', lambda r: r.url.startswith(local_prefixes) or errors.append(r.url))
        page.on('console', lambda m: 'Content Security' in m.text and errors.append(m.text))
        page.goto(url)
        expect(page.locator('#objects')).not_to_have_value('')
        return page

    with ExitStack() as stack:
        yield open_page
    assert errors == []
