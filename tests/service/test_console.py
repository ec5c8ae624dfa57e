"""The console and the API page, in a real browser. All but the last test share one server."""

import io
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.browser import add, chromium, drop, expect, press, saved_rows, watched_page
from tests.support.importing import prepared
from tests.support.pictures import encoded, flat, picture
from tests.support.processes import plugins, serving
from tests.support.repository import put, rescan

pytestmark = pytest.mark.needs("playwright", "chromium")

KEY = "clé"
MARKUP = "<img src=x onerror=alert(1)>"
CORNERS = [f"{colour} {corner}" for colour in ("red", "green", "blue") for corner in "↖↗↙↘"]
ANIMALS = ["fox", "badger", "deer", *"defghijkl"]
PERCENT = f'range = [-5, 5]\nresize = "squash"\nactivation = "sigmoid"\nlabels = {ANIMALS}\n'
PHONE = {"width": 360, "height": 740}


def animal(**percents):
    """An image to which the model `animals` gives about these scores."""
    levels = np.zeros(12)
    for name, percent in percents.items():
        levels[ANIMALS.index(name)] = round(25.5 * (5 + np.log(percent / (100 - percent))))
    return encoded(picture(levels.reshape(3, 4).T, 16, 16))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    prepared(put(folder / "models/corners.onnx", settings=f"{graphs.PLAIN_SETTINGS}labels = {CORNERS}"))
    put(folder / "models/markup.onnx", settings=f"{graphs.PLAIN_SETTINGS}labels = {[MARKUP] * 12}")
    put(folder / "models/animals/1/model.onnx", settings=f'{PERCENT}interpolation = "nearest"\nmin_score = 0.25')
    put(folder / "models/animals/2/model.onnx", settings=f'{PERCENT}min_score = {{ fox = 0.8, "*" = 0.5 }}')
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    arguments = folder / "models", "--device", "faulty", "--fallback", "cpu", "--api-key", KEY
    env = plugins(folder, faulty="faulty:FaultyAdapter")
    with serving(*arguments, env=env, headers={"X-API-Key": KEY.encode()}) as server:
        yield server


@pytest.fixture(scope="module")
def browser(folder):  # The folder comes first, since its import needs an event loop of its own.
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with watched_page(browser, has_touch=True) as opened:
        yield opened


@pytest.fixture
def console(page, shared):
    """Opens the console with the key and a model."""

    def open_with(model, path=""):
        stored = {"tripod-key": KEY.encode().decode("latin-1"), "tripod-model": model}
        page.add_init_script(f"sessionStorage.length || Object.assign(sessionStorage, {json.dumps(stored)})")
        page.goto(shared.url + path)

    return open_with


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def names(page):
    return page.locator(".result:visible h3")


def passing(place):
    return place.locator(".scores li:not(.below) .label")


def broken_words(locator):
    """The words below `locator` that are laid out on more than one line, except in commands, whose URLs must wrap."""
    return locator.evaluate(
        r"""(root) => {
          const [walker, range, found] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), new Range(), []];
          while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/[A-Za-z]+/g)) {
            if (walker.currentNode.parentElement.closest("pre")) break;
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map(({ top }) => top)).size > 1) found.push(word[0]);
          }
          return found;
        }"""
    )


def test_photos_wait_for_the_key_and_names_stay_text(page, shared):
    page.add_init_script("sessionStorage.setItem('tripod-model', 'markup')")
    page.goto(shared.url)
    add(page, (f"it's {MARKUP}.png", encoded()), ("notes.png", b"notes"))
    expect(page.locator(".result").first).to_contain_text("Waiting for the API key")
    for key, outcome in [("wrong", page.get_by_text("That key was refused")), (KEY, page.locator(".device").first)]:
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type(key)
        page.keyboard.press("Enter")
        expect(outcome).to_be_visible()
    expect(page.locator(".label").first).to_have_text(MARKUP)
    expect(names(page).first).to_have_text(f"it's {MARKUP}.png")
    expect(page.locator("#filter option").last).to_have_text(f"{MARKUP} (1)")
    expect(page.locator(".result .problem")).to_contain_text("not JPEG")
    expect(page.locator(".result .problem")).not_to_contain_text("curl")
    expect(page.locator("#details .guess").first).to_be_visible()
    press(page, "Copy as curl")
    expect(page.locator("pre")).to_contain_text("$TRIPOD_API_KEY\" --data-binary '@it'\\''s <img")
    expect(page.locator("pre")).to_contain_text("?model=markup&top_k=5'")
    expect(page.locator("pre + p")).to_contain_text("folder that holds the file, with TRIPOD_API_KEY set")
    with page.expect_popup() as opened:
        page.get_by_role("link", name="API").click()
    expect(opened.value.get_by_text("/v1/classify").first).to_be_visible()
    expect(page.locator(".result")).to_have_count(2)


def test_results_are_sorted_filtered_reviewed_and_saved(page, console):
    console("animals")
    scores = {"sure": {"fox": 95}, "torn": {"badger": 60, "deer": 55}, "faint": {"deer": 30}, "odd": {"fox": 90}}
    add(page, *((name, animal(**each)) for name, each in scores.items()), ("=bad", b"no image"))
    expect(page.locator("#counts")).to_have_text("4 done, 1 failed")
    page.select_option("#order", "doubt")
    expect(names(page)).to_have_text(["faint", "torn", "odd", "sure", "=bad"])
    for key in ["j", "0", "2", "l", *"Stoat", "Enter", "k", "u", "l", *"stoat", "Enter"]:
        page.keyboard.press(key)
    expect(card(page, "sure")).to_be_focused()
    states = ["Accepted as none of these", "Corrected to deer", re.compile("Corrected to [Ss]toat"), "", ""]
    expect(page.locator(".state")).to_have_text(states)
    expect(page.locator("#counts")).to_have_text("4 done, 1 failed, 3 reviewed, 2 corrected, 3 not saved")
    page.select_option("#filter", label="deer (1)")
    expect(names(page)).to_have_text(["torn"])
    page.select_option("#filter", "unreviewed")
    expect(names(page)).to_have_text(["sure"])

    press(page, "Clear")
    with page.expect_event("dialog"):
        page.evaluate("() => setTimeout(() => location.reload())")
    assert page.questions == ["confirm", "beforeunload"]
    rows = [(row["name"], row["label"].lower(), row["predicted"], row["reviewed"]) for row in saved_rows(page)]
    assert rows == [
        ("sure", "fox", "fox", "false"),
        ("torn", "deer", "badger", "true"),
        ("faint", "none of these", "none of these", "true"),
        ("odd", "stoat", "fox", "true"),
        ("'=bad", "", "", "false"),
    ]
    page.select_option("#rows", "reviewed")
    assert [row["name"] for row in saved_rows(page)] == ["torn", "faint", "odd"]
    page.select_option("#rows", "all")
    assert [(row["label"], row["rank"]) for row in saved_rows(page)[1:3]] == [("deer", "2"), ("badger", "1")]

    card(page, "sure").press("a")
    page.select_option("#model", "corners")
    expect(page.locator("#stale")).to_be_visible()
    press(page, "Run all again")
    expect(page.locator("#counts")).to_have_text("4 done, 1 failed, 4 reviewed, 4 corrected, 1 not saved")
    expect(card(page, "sure")).to_contain_text("corners on faulty:0")
    assert saved_rows(page)[0]["label"] == "fox"
    page.reload()
    assert len(page.questions) == 2


def test_a_threshold_is_in_the_unit_shown_and_applies_at_once(page, console, shared):
    console("animals")
    image = animal(fox=70, badger=60, deer=40)
    add(page, ("one", image), ("two", animal(fox=99)))
    as_served = [each["label"] for each in shared.classify(image, model="animals")["predictions"]]
    expect(passing(page)).to_have_text([*as_served, "fox"])
    assert as_served == ["badger"]
    asked = []
    page.on("request", lambda request: "classify" in request.url and asked.append(request))
    for typed, labels in [("50", ["fox", "badger", "fox"]), ("30", ["fox", "badger", "deer", "fox"]), ("75", ["fox"])]:
        page.fill("#min-score", typed)
        expect(passing(page)).to_have_text(labels)
    expect(card(page, "one").locator(".none")).to_contain_text("None of these")
    for field, typed, remark in [
        ("#min-score", "150", "from 0 to 100; 75 is still in use"),
        ("#min-score", "0.5", "For a half, type 50"),
        *(("#top-k", typed, "from 1 to 100; 5 is still in use") for typed in ("0", "5000", "")),
    ]:
        page.fill(field, typed)
        expect(page.locator("#remarks")).to_contain_text(remark)
    page.fill("#top-k", "2")
    expect(page.locator(".label")).to_have_count(4)
    assert not asked
    page.fill("#classes", "deer; badger")
    again = card(page, "one").get_by_role("button", name="Run again")
    again.press("Enter")
    expect(passing(card(page, "one"))).to_have_text(["badger", "deer"])
    expect(again).to_be_focused()
    page.fill("#min-score", "50")
    press(page, "Copy as curl")
    expect(page.locator("pre")).to_contain_text("classes=deer&classes=badger&top_k=2&min_score=0.5'")


def test_the_panel_and_the_cards_follow_the_chosen_version(page, console, shared, folder):
    console("animals")
    page.select_option("#version", "1")
    expect(page.locator("#details")).to_contain_text(re.compile("animals version 1.*nearest"))
    expect(page.locator("#min-score")).to_have_attribute("placeholder", "25")
    add(page, ("one", animal(deer=30)))
    expect(passing(page)).to_have_text(["deer"])
    shutil.rmtree(folder / "models/animals/1")
    rescan(shared)
    expect(page.locator("#details")).to_contain_text("no version 1 any more")
    press(page, "Run again")
    expect(page.locator(".result .note")).to_contain_text("Version 1 is not served any more, so the default, version 2")


def turned(kind):
    """The usual picture, stored on its side with the note that turns it back."""
    exif = Image.Exif()
    exif[0x0112] = 6
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    options = {"xmp": xmp, "quality": 95} if kind == "JPEG" else {"exif": exif, "lossless": True}
    return encoded(picture(width=960, height=640).transpose(Image.Transpose.ROTATE_90), kind, **options)


def test_a_finger_selects_the_region_that_it_sees_and_the_answer_is_in_sight(page, console, shared):
    page.set_viewport_size(PHONE)
    console("corners")
    page.fill("#classes", "red ↖, green ↖, blue ↖")
    add(page, ("first", encoded()), *((kind, turned(kind)) for kind in ("WEBP", "JPEG", "TIFF")))
    expect(page.locator("#counts")).to_have_text("4 done")
    session = page.context.new_cdp_session(page)
    for kind in ("WEBP", "JPEG", "TIFF"):
        card(page, kind).scroll_into_view_if_needed()
        card(page, kind).get_by_role(
            "button", name="Select a region"
        ).click()  # A tap so soon after a swipe is dropped.
        card(page, kind).locator(".frame").scroll_into_view_if_needed()
        box = card(page, kind).locator(".frame").bounding_box()
        for step, corner in [("touchStart", (0.1, 0.55)), ("touchMove", (0.1, 0.9)), ("touchMove", (0.4, 0.9))]:
            point = {"x": box["x"] + corner[0] * box["width"], "y": box["y"] + corner[1] * box["height"]}
            session.send("Input.dispatchTouchEvent", {"type": step, "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        part = card(page, kind).locator("+ .part")
        expect(part.locator(".label").first).to_have_text("blue ↖")
        expect(part.get_by_role("button", name="Select a region")).to_be_visible()  # Its picture has come too.
        expect(part.locator(".label").first).to_be_in_viewport()
        region = [*map(int, part.locator("h3").inner_text().split()[-1].split(","))]
        assert region == pytest.approx([96, 352, 288, 224], abs=6)
    expect(part.locator(".draggable")).to_be_visible()
    for name in ("Heat map", "Compare devices", "Copy as curl"):
        part.get_by_role("button", name=name).tap()
    expect(page.locator(".heat")).to_have_js_property("naturalWidth", graphs.SIDE)
    expect(page.locator(".comparison td:first-child")).to_have_text(["faulty:0", "cpu"])
    assert float(page.locator(".comparison td").last.inner_text()) < 0.001
    assert len(saved_rows(page)) == 4
    assert broken_words(page.locator("main")) == []
    assert page.locator(".comparison").evaluate("(box) => box.scrollWidth <= box.clientWidth")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.needs("av")
def test_a_video_shows_its_labels_over_time_and_tiles_reach_the_edges(page, console):
    from tests.support.videos import video

    console("corners")
    page.fill("#classes", "red ↘, green ↘, blue ↘")
    add(page, ("clip.webm", video("webm", "libvpx-vp9", seconds=3, deadline="realtime")))
    expect(page.locator(".stretches li")).to_have_text(
        [re.compile(each) for each in ("0:00red", "0:01green", "0:02blue")]
    )
    assert [row["label"] for row in saved_rows(page)] == [""]
    press(page, "Clear")
    wide = Image.new("RGB", (64, 16))
    wide.paste((0, 250, 0), (56, 8, 64, 16))
    page.get_by_role("switch").check()
    add(page, ("wide", encoded(wide)))
    expect(card(page, "wide")).to_contain_text("in tiles")
    assert [(row["label"], row["region"], row["score"]) for row in saved_rows(page)] == [
        ("green ↘", "48,0,16,16", "250")
    ]


def test_a_thumbnail_is_upright_and_comes_with_the_images_size(shared):
    response = shared.post("/v1/preview?model=corners&whole=true", content=turned("WEBP"))
    image = Image.open(io.BytesIO(response.content))
    assert (response.headers["Tripod-Image-Size"], image.size) == ("960x640", (448, 299))
    assert image.getpixel((0, 298)) == picture().getpixel((0, 63))
    for query, message in [("whole=1", "true or false"), ("whole=true&region=0,0,9,9", "exclude each other")]:
        assert message in shared.post(f"/v1/preview?model=corners&{query}", content=flat(1)).json()["detail"]


def test_heat_maps_take_turns_and_are_cancelled(page, console, folder):
    console("corners")
    add(page, *((f"{number}.png", encoded()) for number in range(7)))
    expect(page.locator("#counts")).to_have_text("7 done")
    events = []
    for kind in ("request", "requestfinished", "requestfailed"):
        page.on(kind, lambda request, kind=kind: "explain" in request.url and events.append(kind))
    (slow := folder / "slow").touch()
    try:
        page.get_by_role("button", name="Heat map").evaluate_all("(all) => all.forEach((each) => each.click())")
        expect(page.locator(".pane")).to_have_count(7)
        with page.expect_event("requestfailed", lambda request: "explain" in request.url):
            press(page, "Clear")
    finally:
        slow.unlink()
    with page.expect_response("**/health"):
        expect(page.locator(".result")).to_have_count(0)
    assert events == [*["request", "requestfinished"] * events.count("requestfinished"), "request", "requestfailed"]


def test_a_dropped_folder_keeps_every_result_and_a_pasted_image_can_be_saved(page, console, tmp_path):
    (deep := tmp_path / "photos/deep").mkdir(parents=True)
    for number in range(104):  # A browser lists a folder a hundred files at a time.
        (deep / f"{number}.png").write_bytes(flat(number))
    console("corners")
    page.fill("#top-k", "1")
    drop(page, tmp_path / "photos")
    expect(page.locator("#counts")).to_have_text("104 done")
    page.evaluate(
        """(bytes) => {
          const clipboardData = new DataTransfer();
          clipboardData.items.add(new File([Uint8Array.from(bytes)], "image.png", { type: "image/png" }));
          dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        list(flat(9)),
    )
    pasted = card(page, "pasted-1.png")
    press(pasted, "Copy as curl")
    with page.expect_download() as saved:
        press(pasted, "Save it as pasted-1.png")
    assert f"'@{saved.value.suggested_filename}'" in pasted.inner_text() and saved.value.path().read_bytes() == flat(9)
    rows = {row["name"]: row for row in saved_rows(page)}
    assert len(rows) == 105 and rows["photos/deep/7.png"]["score"] == "7"
    expect(page.locator("#notice")).to_contain_text("pasted-1.png was pasted")
    expect(page.locator("#crop img")).to_have_js_property("naturalWidth", graphs.SIDE)
    page.click("#clear")
    expect(page.locator(".result")).to_have_count(0)
    expect(page.locator("#crop")).to_be_hidden()


def test_the_api_page_takes_the_key_and_sends_what_it_shows(page, shared):
    page.set_viewport_size(PHONE)
    assert page.goto(f"{shared.url}/docs").status == 401
    page.fill("#key", KEY)
    press(page, "Use key")

    def operation(path, parameter):
        block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
        block.locator(".opblock-summary-method").click()
        block.locator(f'[data-param-name="{parameter}"] input').fill("corners")
        return block

    def execute(block):
        with page.expect_response(lambda response: response.request.method == "POST") as sent:
            block.locator("button.execute").click()
        return sent.value.json()

    block = operation("/v1/classify", "model")
    expect(block.get_by_text("Egyptian cat").first).to_be_visible()
    assert execute(block)["code"] == "empty_image"
    files = [{"name": name, "mimeType": "image/png", "buffer": encoded()} for name in ("one.png", "two.png")]
    block.locator("input[type=file]").set_input_files(files)
    assert [each["name"] for each in execute(block)["results"]] == ["one.png", "two.png"]
    block.locator("button.reset").click()
    expect(block.locator("input[type=file]")).to_have_value("")
    assert execute(block)["code"] == "empty_image"
    block.locator("input[type=file]").set_input_files(files)
    block.locator(".body-param-content-type select").select_option("application/json")
    expect(block.locator("textarea")).to_have_value(re.compile(r'^\{\s+"images": \[\s+"iVBOR'))
    assert len(execute(block)["results"]) == 1
    assert broken_words(block.locator(".parameters")) == []
    block.locator(".opblock-summary-method").click()
    assert execute(operation("/v2/models/{name}/infer", "name"))["outputs"][0]["shape"] == [1, 12]
    page.get_by_role("link", name="openapi.json").click()
    expect(page.locator("pre")).to_contain_text('"openapi"')


def test_the_page_outlasts_a_start_a_dead_worker_a_freeze_and_a_restart(page, folder, faulty, tmp_path):
    models = tmp_path / "models"
    put(models / "first.onnx")
    for number in "12":
        put(models / f"second/{number}/model.onnx", settings='activation = "softmax"')
    (loading := tmp_path / "loading").touch()
    with serving(models, "--device", "faulty", env=faulty, wait=False) as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("starting")
        add(page, ("before", encoded()))
        expect(card(page, "before")).to_contain_text("Waiting for the server to start")
        loading.unlink()
        expect(card(page, "before")).to_contain_text("first on faulty:0")
        state = page.locator(".device", has=page.get_by_role("heading", name="faulty:0")).locator(".badge")
        loading.touch()
        os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
        expect(state).to_have_text("recovering")
        loading.unlink()
        expect(state).to_have_text("ready")
        page.select_option("#model", "second")
        page.select_option("#version", "1")
        rate = page.locator("#traffic .number").first
        expect(rate).to_have_text(re.compile(r"^\d.*at most"))
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#health")).to_have_text("not answering")
            expect(rate).to_have_text(re.compile("^unknown"))
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#health")).to_have_text("ok")
    add(page, ("during", encoded()))
    expect(card(page, "during")).to_contain_text("Waiting for the server")
    with serving(models, "--device", "faulty", "--port", server.port, env=faulty) as server:
        expect(card(page, "during")).to_contain_text(re.compile("second version 1 on faulty:0.*--labels"))
        expect(page.locator("#crop figcaption")).to_have_text("What second sees of during")
        shutil.rmtree(models / "second")
        rescan(server)
        page.reload()
        expect(page.locator("#model option")).to_have_text(["first", "second (not served)"])
        add(page, ("after", encoded()))
        expect(page.locator(".result .problem")).to_contain_text("no model is called 'second'")
        page.select_option("#model", "first")
        press(page, "Retry those that failed")
        expect(card(page, "after")).to_contain_text("first on faulty:0")
