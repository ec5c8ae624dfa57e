"""Classes from words, on a small CLIP."""

import base64
import json

import numpy as np
import pytest

from tests.support import towers
from tests.support.importing import prepared
from tests.support.pictures import encoded, picture
from tests.support.processes import serving, tripod, until

pytestmark = pytest.mark.needs("torch", "transformers", "onnxscript", "opencl")

CLASSES = ["cat", "red fox", "dog"]
IMAGE = picture(width=towers.SIDE, height=towers.SIDE)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    prepared(folder := towers.clip(tmp_path_factory.mktemp("clip")))
    return folder


@pytest.fixture(scope="module")
def expected(clip):
    powers = np.exp(towers.own_logits(clip, IMAGE, CLASSES)[0])
    assert np.ptp(powers / powers.sum()) > 0.05
    return powers / powers.sum()


def test_words_are_classes_and_each_phrase_is_read_once(clip, expected, tmp_path):
    config = tmp_path / "tripod.toml"
    config.write_text(f'[models.named]\nsource = "{clip}"\nlabels = {CLASSES}\n[models.bare]\nsource = "{clip}"')
    with serving("--config", config, "--device", "cpu,opencl", "--fronts", "2") as server:
        for device in ("cpu", "opencl"):
            found = server.classify(encoded(IMAGE), model="bare", classes=CLASSES, top_k=0, device=device)
            np.testing.assert_allclose(found["scores"], expected, atol=1e-3)
        best, too_long = CLASSES[expected.argmax()], ["cat", "x" * 200]
        for asked, cause in [([], "?classes=cat"), (["cat"], "always 1"), (too_long, "the model reads 77")]:
            response = server.post("/v1/classify", content=encoded(), params={"model": "bare", "classes": asked})
            assert response.status_code == 400 and cause in response.json()["detail"]
        (text_side,) = server._holding("TextTower")
        text_side.kill()
        until(lambda: not server._holding("TextTower"))
        assert server.classify(encoded(IMAGE), model="named")["predictions"][0]["label"] == best
        assert next(iter(server.post("/predictions/named", content=encoded(IMAGE)).json())) == best
        assert len(server.classify(encoded(), model="bare", classes="dog,cat")["predictions"]) == 2
        query = {"model": "bare", "classes": CLASSES, "class": "dog"}
        explained = server.post("/v1/explain", content=encoded(IMAGE), params=query).json()["prediction"]
        assert explained == {"index": 2, "label": "dog", "score": pytest.approx(expected[2], abs=1e-3)}
        tensor = {
            "name": "images",
            "datatype": "BYTES",
            "shape": [1],
            "data": [base64.b64encode(encoded(IMAGE)).decode()],
        }
        logits = server.post("/v2/models/named/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"]
        np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(), expected, atol=1e-3)
        assert not server._holding("TextTower")
        assert len(server.classify(encoded(), model="bare", classes="new,words")["predictions"]) == 2


@pytest.mark.slow
def test_words_are_taught_to_a_model_that_needs_no_torch(clip, expected, tmp_path):
    done = tripod("teach", clip, "--classes", ",".join(CLASSES), "-o", tmp_path / "pets.onnx", "--json")
    assert list(json.loads(done.stdout)["classes"]) == CLASSES
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    IMAGE.save(tmp_path / "image.png")
    asked = "image.png", "--model", "pets.onnx", "--device", "opencl", "--top-k", "0", "--json"
    done = tripod("classify", *asked, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    np.testing.assert_allclose(json.loads(done.stdout)["results"][0]["scores"], expected, atol=1e-3)
