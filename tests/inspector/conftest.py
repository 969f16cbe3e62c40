"""Headless Chromium. Each test leaves a screenshot in build/screenshots."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.parts import ROOT, unavailable

ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


# Not for the session: while Playwright runs, no asyncio test can.
@pytest.fixture(scope="module")
def browser():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (program := next(filter(None, programs), None)):
        unavailable("Chromium is not on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK])


@pytest.fixture
def page(browser, request):
    """It fails the test if a script fails, or if anything is asked of another origin."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        viewport={"width": 1120, "height": 720}, permissions=permissions
    ) as tab:
        page, faults, origins = tab.new_page(), [], set()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: origins.add(sent.url.split("/")[2]))
        yield page
        name = re.sub(r"\W+", "_", request.node.name)
        page.screenshot(path=ROOT / "build" / "screenshots" / f"{name}.png")
    assert (faults, len(origins)) == ([], 1)
