"""The console in a real browser."""

import os
import shutil
import signal

import pytest

from tests.support import graphs
from tests.support.pictures import encoded, photo
from tests.support.processes import serving

pytestmark = pytest.mark.needs("playwright", "chromium")

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        troubles = []
        opened.on("pageerror", troubles.append)
        opened.on("dialog", troubles.append)
        opened.on("console", lambda message: "Content Security Policy" in message.text and troubles.append(message))
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or troubles.append(request))
        yield opened
        assert troubles == []


@pytest.mark.needs("opencl")
def test_a_photo_is_labelled_compared_and_a_dead_worker_comes_back(page):
    from playwright.sync_api import expect

    with serving("--device", "cpu", "--fallback", "opencl", "--max-batch", "1") as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("ok")
        page.set_input_files("#files", photo("chelsea.png"))
        expect(page.locator(".label").first).to_have_text("Egyptian cat")
        expect(page.locator("#crop img")).to_have_js_property("naturalWidth", 224)
        page.get_by_role("button", name="Compare devices").press("Enter")
        expect(page.locator(".comparison td:first-child")).to_have_text(["cpu", "opencl:0"])
        assert float(page.locator(".comparison td").last.inner_text()) < 0.001
        state = page.locator(".device", has=page.get_by_role("heading", name="opencl:0")).locator(".badge")
        os.kill(server.device("opencl:0")["pid"], signal.SIGKILL)
        expect(state).to_have_text("recovering")
        expect(state).to_have_text("ready")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360


def test_the_key_is_asked_for_and_names_stay_text(page, tmp_path):
    from playwright.sync_api import expect

    path = graphs.save(tmp_path, settings=f"{graphs.PLAIN_SETTINGS}labels = {[MARKUP] * 12}")
    with serving(path, "--device", "cpu", "--api-key", "clé") as server:
        page.goto(server.url)
        for key, outcome in [
            ("wrong", page.get_by_text("That key was refused")),
            ("clé", page.locator(".device").first),
        ]:
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            expect(outcome).to_be_visible()
        files = [(f"it's {MARKUP}.png", encoded()), ("notes.png", b"notes")]
        page.set_input_files(
            "#files", [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files]
        )
        expect(page.locator(".label").first).to_have_text(MARKUP)
        expect(page.locator(".result h3").first).to_have_text(files[0][0])
        expect(page.locator(".result .problem")).to_contain_text("not JPEG")
        expect(page.locator("#details .guess").first).to_be_visible()
        page.get_by_role("button", name="Copy as curl").first.click()
        expect(page.locator("pre")).to_contain_text("$TRIPOD_API_KEY\" --data-binary '@it'\\''s <img")


def test_the_api_page_needs_no_other_host(page, server):
    page.goto(f"{server.url}/docs")
    page.get_by_text("/v1/classify").first.click()
    assert page.get_by_text("How many classes to give").is_visible()
