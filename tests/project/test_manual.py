"""The README's and the manual's examples work as written."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import onnx
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.pictures import flat, photo
from tests.support.processes import COMMAND, ROOT, serving
from tripod.config import KEYS, Settings, load_settings
from tripod.models.settings import ModelSettings, read_settings
from tripod.text import shown

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, *names):
    pages = [page for page in PAGES if not names or page.name in names]
    return [text for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


# The first page serves a model of its own, so it has a test of its own.
FIRST_PAGE = ROOT / "docs/getting-started.md"
OTHER_PAGES = [page.name for page in PAGES if page != FIRST_PAGE]
CURLS = [line for text in blocks("sh", *OTHER_PAGES) for line in text.splitlines() if "curl " in line]


def as_shown(answer, example):
    """The fields of an answer that the example has, with scores rounded as the manual rounds them."""
    if isinstance(example, dict):
        return {key: as_shown(answer[key], value) for key, value in example.items()}
    if isinstance(example, list):
        return [as_shown(*pair) for pair in zip(answer, example, strict=True)]
    return round(answer, 2) if isinstance(answer, float) else answer


@pytest.mark.needs("curl")
def test_the_first_page_serves_two_versions_of_a_model(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo("chelsea.png").read_bytes())
    model = graphs.network(classes=3)
    onnx.save(model, tmp_path / "pets.onnx")
    head = next(tensor for tensor in model.graph.initializer if tensor.name == "w3")
    head.CopyFrom(onnx.numpy_helper.from_array(4 * onnx.numpy_helper.to_array(head), "w3"))
    onnx.save(model, tmp_path / "pets-retrained.onnx")
    env = {**os.environ, "no_proxy": "*", "TRIPOD_DEVICE": "cpu"}
    tripod_function = f'tripod() {{ {shlex.join(COMMAND)} "$@"; }}\n'

    install, *steps = re.findall(r"```(\w+)\n(.*?)```", FIRST_PAGE.read_text(), re.DOTALL)
    assert "pip install ." in install[1]  # The slow tests install the package.
    with ExitStack() as stack:
        port, output = None, None
        for language, text in steps:
            if language == "json":
                assert as_shown(json.loads(output), json.loads(text)) == json.loads(text)
            elif language == "text":
                assert text in output
            elif text.startswith("tripod serve"):
                port = stack.enter_context(serving(*shlex.split(text)[2:], cwd=tmp_path, env=env)).port
            else:
                script = tripod_function + text.replace(":8000", f":{port}")
                output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)
    assert json.loads(output)["versions"] == ["1", "2"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "photo.jpg").write_bytes(photo("chelsea.png").read_bytes())
    with serving(env={"TRIPOD_ENGINE": "onnxruntime"}) as server:  # Otherwise it would compile the other engines.
        yield lambda *command: subprocess.check_output(
            [part.replace(":8000", f":{server.port}") for part in command],
            cwd=folder,
            text=True,
            env={**os.environ, "no_proxy": "*"},
        )


@pytest.mark.needs("curl")
def test_requests(run):
    lines = [line for line in CURLS if "classes=" not in line]
    assert len(lines) >= 5
    for line in lines:
        assert "Egyptian cat" in run("sh", "-c", line), line


@pytest.mark.needs("curl")
def test_an_animal_in_the_corner_of_a_frame_is_found_only_with_tiles(run, tmp_path):
    frame = Image.new("RGB", (1920, 1080), (110, 120, 100))
    frame.paste(Image.open(photo("chelsea.png")), (1920 - 451, 1080 - 300))
    frame.save(tmp_path / "frame.jpg")

    def best(query):
        body = run("curl", "-sF", f"image=@{tmp_path}/frame.jpg", f"localhost:8000/v1/classify?{query}")
        return json.loads(body)["results"][0]["predictions"]

    assert not any(each["label"].endswith(" cat") for each in best(""))
    cat = next(each for each in best("tiles=4x3&combine=max") if each["label"].endswith(" cat"))
    x, y, width, height = cat["region"]
    assert (x + width, y + height) == (1920, 1080) and cat["score"] > 0.2


@pytest.mark.slow
@pytest.mark.needs("curl", "transformers")
def test_requests_with_words(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo("chelsea.png").read_bytes())
    with serving("google/siglip-base-patch16-224") as server:
        lines = [line.replace(":8000", f":{server.port}") for line in CURLS if "classes=" in line]
        bodies = [
            subprocess.check_output(["sh", "-c", line], cwd=tmp_path, env={**os.environ, "no_proxy": "*"})
            for line in lines
        ]
    assert {json.loads(body)["results"][0]["predictions"][0]["label"] for body in bodies} == {"cat"}


@pytest.mark.needs("tritonclient")
@pytest.mark.parametrize("code", blocks("python", "README.md", "python.md", "protocols.md"), ids=lambda code: code[:24])
def test_python_examples(run, code):
    assert "Egyptian cat" in run(sys.executable, "-c", code)


def test_the_example_adapter_installs_as_a_package_and_serves(tmp_path):
    (tmp_path / "my_package.py").write_text(blocks("python", "adapters.md")[0])
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "my-package"\nversion = "1"\n' + blocks("toml", "adapters.md")[0]
    )
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "site", tmp_path], check=True)
    with serving(graphs.save(tmp_path), "--device", "reference", env={"PYTHONPATH": str(tmp_path / "site")}) as server:
        answer = server.classify(flat(3), top_k=0)
    assert (answer["device"], answer["scores"]) == ("reference:0", [3] * 12)


def test_the_configuration_reference_is_the_real_settings():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    fields = Settings.model_fields
    assert rows == [(key, shown(fields[key].default), fields[key].description) for key in KEYS]
    text = (ROOT / "docs/preprocessing.md").read_text()
    assert [key for key in ModelSettings.model_fields if f"`{key}`" not in text and f"\n{key} = " not in text] == []


def test_the_example_files_load(tmp_path):
    (tmp_path / "config.toml").write_text(blocks("toml", "configuration.md")[0])
    assert list(load_settings({"config": tmp_path / "config.toml"}).tables) == ["general", "birds"]
    (tmp_path / "model.toml").write_text(blocks("toml", "preprocessing.md")[0])
    assert read_settings(tmp_path / "model.toml").crop_fraction == 0.875


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
