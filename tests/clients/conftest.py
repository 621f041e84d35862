import shutil
from collections.abc import Iterator

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

import weather
from harness import SCRIPTED, Server


@pytest.fixture(scope="session", params=SCRIPTED, ids=lambda model: model.name)
def server(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    flags = ["--context", str(weather.CONTEXT), "--keep-alive-ms", "50"]
    with request.param.serve(
        tmp_path_factory.mktemp("model"), weather.rules(request.param), *flags
    ) as server:
        yield server


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "the page's tests need chromium on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """A new tab. A script's error, a breach of the policy or a request to another server fails the test."""
    page = browser.new_page()
    page.set_default_timeout(60_000)
    faults: list[str] = []
    hosts: set[str] = set()
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda it: None if "Failed to load resource" in it.text else faults.append(it.text))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.context.close()
    assert not faults and len(hosts) == 1, (faults, hosts)
