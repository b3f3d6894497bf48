import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import KEY
from tests.support.stack import served

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
FAKE_DEVICES = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    files = str(tmp_path_factory.mktemp("files"))
    with served(tiny_model, api_key=[KEY], files_url=files, max_video_frames=4) as client:
        client.http.headers["Authorization"] = f"Bearer {KEY}"
        yield client


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "Run scripts/install-chromium.sh."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE + FAKE_DEVICES)


@pytest.fixture
def page(browser, client):
    """The playground with the key entered. A JavaScript error or a CSP violation fails the test."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(client.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("#model")).not_to_be_empty()
        page.get_by_label("Max tokens").fill("8")
        yield page
    assert not faults
