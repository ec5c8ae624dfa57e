"""The console in a real browser."""

import csv
import os
import re
import shutil
import signal

import pytest

from tests.support import graphs
from tests.support.pictures import encoded, flat
from tests.support.processes import serving

pytestmark = pytest.mark.needs("playwright", "chromium")

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        troubles = []
        opened.on("pageerror", troubles.append)
        opened.on("dialog", troubles.append)
        opened.on("console", lambda message: "Content Security Policy" in message.text and troubles.append(message))
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or troubles.append(request))
        yield opened
        assert troubles == []


def add(page, *files):
    page.set_input_files("#files", [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files])


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def test_a_photo_is_labelled_compared_and_a_dead_worker_comes_back(page, expect, probe, faulty, tmp_path):
    (loading := tmp_path / "loading").touch()
    with serving(probe, "--device", "faulty", "--fallback", "cpu", env=faulty, wait=False) as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("starting")
        add(page, ("photo.png", encoded()))
        expect(page.locator(".result")).to_contain_text("Waiting for the server to start")
        loading.unlink()
        server.wait_until_started()
        expect(page.locator("#health")).to_have_text("ok")
        expect(page.locator(".label").first).to_have_text("red ↘")
        expect(page.locator("#crop img")).to_have_js_property("naturalWidth", graphs.SIDE)
        page.get_by_role("button", name="Compare devices").press("Enter")
        press(page, "Copy as curl")
        expect(page.locator(".comparison td:first-child")).to_have_text(["faulty:0", "cpu"])
        expect(page.locator("pre")).to_be_visible()
        assert float(page.locator(".comparison td").last.inner_text()) < 0.001
        state = page.locator(".device", has=page.get_by_role("heading", name="faulty:0")).locator(".badge")
        loading.touch()
        os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
        expect(state).to_have_text("recovering")
        loading.unlink()
        expect(state).to_have_text("ready")
        page.set_viewport_size({"width": 320, "height": 700})
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 320
        assert page.locator(".comparison").evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_photos_wait_for_the_key_and_names_stay_text(page, expect, tmp_path):
    path = graphs.save(tmp_path, settings=f"{graphs.PLAIN_SETTINGS}labels = {[MARKUP] * 12}")
    with serving(path, "--device", "cpu", "--api-key", "clé") as server:
        page.goto(server.url)
        add(page, (f"it's {MARKUP}.png", encoded()), ("notes.png", b"notes"))
        expect(page.locator(".result").first).to_contain_text("Waiting for the API key")
        for key, outcome in [
            ("wrong", page.get_by_text("That key was refused")),
            ("clé", page.locator(".device").first),
        ]:
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            expect(outcome).to_be_visible()
        expect(page.locator(".label").first).to_have_text(MARKUP)
        expect(page.locator(".result h3").first).to_have_text(f"it's {MARKUP}.png")
        expect(page.locator(".result .problem")).to_contain_text("not JPEG")
        expect(page.locator(".result .problem")).not_to_contain_text("curl")
        expect(page.locator("#details .guess").first).to_be_visible()
        press(page, "Copy as curl")
        expect(page.locator("pre")).to_contain_text("$TRIPOD_API_KEY\" --data-binary '@it'\\''s <img")
        expect(page.locator("pre + p")).to_have_text(re.compile("folder that holds the image, with TRIPOD_API_KEY set"))


@pytest.mark.slow
def test_the_chosen_model_outlasts_a_freeze_a_restart_and_a_reload(page, expect, tmp_path):
    graphs.save(tmp_path, "first")
    for number in ("1", "2"):
        (tmp_path / "second" / number).mkdir(parents=True)
        graphs.save(tmp_path / "second" / number, "model", settings='activation = "softmax"')
    with serving(tmp_path, "--device", "cpu") as server:
        page.goto(server.url)
        page.select_option("#model", "second")
        expect(page.locator("#details tr").nth(1)).to_have_text("version 2 (default)ready")
        page.select_option("#version", "1")
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#health")).to_have_text("not answering")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#health")).to_have_text("ok")
    add(page, ("during.png", encoded()))
    expect(page.locator(".result")).to_contain_text("Waiting for the server")
    with serving(tmp_path, "--device", "cpu", "--port", server.port):
        expect(page.locator(".result")).to_contain_text("second version 1 on cpu")
        expect(page.locator(".result .note")).to_contain_text("--labels")
        expect(page.locator("#details .note")).to_contain_text("guessed")
        expect(page.locator("#crop figcaption")).to_have_text("What second sees of during.png")
    with serving(tmp_path / "first.onnx", "--device", "cpu", "--port", server.port):
        page.reload()
        expect(page.locator("#model option")).to_have_text(["first", "second (not served)"])
        add(page, ("after.png", encoded()))
        expect(page.locator(".result .problem")).to_contain_text("no model is called 'second'")
        page.select_option("#model", "first")
        press(page, "Retry those that failed")
        expect(page.locator(".result")).to_contain_text("first on cpu")


def test_a_dropped_folder_keeps_every_result_and_saves_them(page, expect, server, tmp_path):
    (folder := tmp_path / "photos/deep").mkdir(parents=True)
    for number in range(204):
        (folder / f"{number}.png").write_bytes(flat(number))
    (tmp_path / "=z.png").write_bytes(b"no image")
    page.goto(server.url)
    page.fill("#top-k", "1")
    dragged = {"items": [], "files": [str(tmp_path / "photos"), str(tmp_path / "=z.png")], "dragOperationsMask": 1}
    browser = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 150, "data": dragged})
    expect(page.locator("#counts")).to_have_text("204 done, 1 failed")
    expect(page.locator(".result")).to_have_count(205)
    with page.expect_download() as saved:
        press(page, "Save as CSV")
    rows = {row["name"]: row for row in csv.DictReader(saved.value.path().read_text("utf-8-sig").splitlines())}
    assert len(rows) == 205 and rows["photos/deep/7.png"]["score"] == "7" and "not JPEG" in rows["'=z.png"]["error"]
    expect(page.locator("#traffic .number").last).to_contain_text("ms, at most")
    press(page, "Clear")
    expect(page.locator(".result")).to_have_count(0)
    expect(page.locator("#crop")).to_be_hidden()


def test_classes_a_threshold_a_dragged_region_and_a_heat_map(page, expect, server):
    page.goto(server.url)
    page.fill("#classes", "red ↖, blue ↖")
    page.fill("#min-score", "100")
    add(page, ("quadrants.png", encoded()))
    expect(page.locator(".label")).to_have_text(["red ↖"])
    press(page, "red ↖")
    expect(page.locator(".heat")).to_have_js_property("naturalWidth", 16)
    box = page.locator(".draggable").bounding_box()
    page.mouse.move(box["x"] + 4, box["y"] + 36)
    page.mouse.down()
    page.mouse.move(box["x"] + 44, box["y"] + 200)
    page.mouse.up()
    expect(page.locator(".result h3").first).to_have_text(re.compile(r"region 4,3[56],40,2[89]"))
    expect(page.locator(".label")).to_have_text(["blue ↖", "red ↖"])
    page.fill("#min-score", "250")
    press(page, "Run again")
    expect(page.locator(".none")).to_contain_text("None of these")


def test_the_api_page_takes_the_key_and_several_images(page, expect, probe):
    with serving(probe, "--device", "cpu", "--api-key", "k") as server:
        assert page.goto(f"{server.url}/docs").status == 401
        page.fill("#key", "k")
        press(page, "Use key")
        page.get_by_text("/v1/classify").first.click()
        expect(page.get_by_text("Egyptian cat").first).to_be_visible()
        files = [{"name": name, "mimeType": "image/png", "buffer": encoded()} for name in ("one.png", "two.png")]
        page.set_input_files("input[type=file]", files)
        press(page, "Execute")
        expect(page.locator(".live-responses-table")).to_contain_text(re.compile(r"one\.png.*red ↘.*two\.png", re.S))
