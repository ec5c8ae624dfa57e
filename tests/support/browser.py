"""A real Chromium on the console, which may reach only this host."""

import csv
import io
import shutil
from contextlib import contextmanager

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=25_000)
    return expect(locator)


@contextmanager
def chromium():
    """While this is open, Playwright's event loop stops `asyncio.run` from working in the same thread."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


@contextmanager
def watched_page(browser, **options):
    """Fails on a script's error, a breach of the security policy, an alert, or a request to another host."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page, troubles = context.new_page(), []
        page.questions = []

        def answer(dialog):
            (troubles if dialog.type == "alert" else page.questions).append(dialog.type)
            dialog.dismiss()

        page.on("dialog", answer)
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and troubles.append(message))
        page.on("request", lambda each: "//127.0.0.1:" in each.url or each.url[:5] == "data:" or troubles.append(each))
        yield page
        assert troubles == []


def add(page, *files):
    """Picks files, each a name and its bytes."""
    page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in files])


def drop(page, *paths):
    dragged = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 150, "data": dragged})


def press(place, name):
    place.get_by_role("button", name=name).first.click()


def save(page):
    """Returns the bytes of the CSV that the page saves."""
    with page.expect_download() as saved:
        page.click("#csv")
    return saved.value.path().read_bytes()


def saved_rows(page):
    return list(csv.DictReader(io.StringIO(save(page).decode("utf-8-sig"))))
