"""Once round the loop of docs/proving.md: classify, correct, teach, compare and promote, while requests keep coming."""

import json
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.browser import chromium, drop, expect, save, watched_page
from tests.support.pictures import encoded
from tests.support.processes import serving, tripod, until

pytestmark = pytest.mark.needs("playwright", "chromium")

TINTS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230)}


def tinted(name, seed):
    rng = np.random.default_rng([seed, *TINTS[name]])
    return Image.fromarray((TINTS[name] + rng.integers(-25, 26, 3) * np.ones((32, 32, 1))).astype(np.uint8))


def write(pattern, names, seeds):
    for name in names:
        for seed in seeds:
            (path := pattern(name, seed)).parent.mkdir(parents=True, exist_ok=True)
            tinted(name, seed).save(path)


@contextmanager
def asking(server, image):
    """Yields the list of each answer's version and labels. Fails if any request was lost."""
    answers, stop = [], threading.Event()

    def ask():
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
            while not stop.wait(0.02):
                try:
                    body = http.post("/v1/classify", content=image).json()
                    answers.append((body["version"], *(each["label"] for each in body["results"][0]["predictions"])))
                except Exception as error:
                    answers.append(error)

    (thread := threading.Thread(target=ask)).start()
    try:
        yield answers
    finally:
        stop.set()
        thread.join()
    assert not [each for each in answers if isinstance(each, Exception)]


def test_corrections_become_a_version_that_ships_only_when_it_is_promoted(tmp_path):
    def run(*arguments, status=0):
        done = tripod(*arguments, "--device", "cpu", "--engine", "onnxruntime", "--json", cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    graphs.save(tmp_path, "net", graphs.network(), 'range = [-1, 1]\nresize = "squash"')
    write(lambda name, seed: tmp_path / f"first/{name}/{seed}.png", ["red", "green"], range(4))
    write(lambda name, seed: tmp_path / f"new/{name}-{seed}.png", TINTS, range(5))
    write(lambda name, seed: tmp_path / f"held-out/{name}/{seed}.png", TINTS, range(10, 18))
    (garden := tmp_path / "models/garden/1").mkdir(parents=True)
    run("teach", "net.onnx", "first", "-o", "models/garden/1/model.onnx")
    garden.with_name("tripod.toml").write_text("# The garden's camera\ndefault_version = 1\n")
    flags = "--watch", "--device", "cpu", "--engine", "onnxruntime", "--decoders", 1
    with serving(tmp_path / "models", *flags) as server, asking(server, encoded(tinted("blue", 99))) as answers:
        with chromium() as browser, watched_page(browser) as page:
            page.goto(server.url)
            drop(page, tmp_path / "new")
            expect(page.locator("#counts")).to_have_text("15 done")
            page.focus("#order")
            page.select_option("#order", "name")
            for key in ["j", *["l", *"blue", "Enter"] * 5, *"a" * 10]:
                page.keyboard.press(key)
            expect(page.locator("#counts")).to_contain_text("15 reviewed, 5 corrected")
            page.select_option("#rows", "reviewed")
            (tmp_path / "corrected.csv").write_bytes(save(page))

        garden.with_name("2").mkdir()
        taught = run("teach", "net.onnx", "corrected.csv", "-o", "models/garden/2/model.onnx")
        assert (taught["classes"], taught["cached"]) == (dict.fromkeys(TINTS, 5), 8)
        until(lambda: "served only to requests that name it" in server.log)
        assert server.classify(encoded(tinted("blue", 99)), version=2)["predictions"][0]["label"] == "blue"

        compared = run("compare", "models/garden@1", "models/garden@2", "held-out", "--max-drop", 0)
        assert {name.split("/")[1] for name in compared["better"]} >= {"blue"} and compared["p_value"] < 0.05
        assert {version for version, *_ in answers} == {"1"}

        run("promote", "models/garden", 2)
        until(lambda: answers[-1] == ("2", "blue"))
        assert garden.with_name("tripod.toml").read_text() == "# The garden's camera\ndefault_version = 2\n"
