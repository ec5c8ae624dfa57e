"""DINOv2 and SigLIP against transformers itself, on real photos."""

import numpy as np
import pytest
from PIL import Image

from tests.support import towers
from tests.support.pictures import photo
from tests.support.processes import tripod
from tripod import Classifier
from tripod.models import hub

pytestmark = pytest.mark.needs("transformers", "opencl")

PHOTOS = [photo(name) for name in ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg")]
DEVICES = "cpu", "opencl"


def pictures():
    return [Image.open(path).convert("RGB") for path in PHOTOS]


def check_vectors(folder):
    import torch
    import transformers

    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(pictures(), return_tensors="pt")
    with torch.no_grad():
        own = transformers.AutoModel.from_pretrained(folder)(**pixels).pooler_output
    with Classifier(folder, device=DEVICES, max_batch=2) as model:
        for device in DEVICES:
            found = np.array([each["embedding"] for each in model.embed(PHOTOS, device)])
            assert (found * torch.nn.functional.normalize(own).numpy()).sum(axis=1).min() >= 0.99


@pytest.mark.slow
def test_a_small_backbone_gives_its_own_vectors_and_is_taught_from_its_tokens_too(tmp_path):
    check_vectors(backbone := towers.dino(tmp_path / "dino"))
    for name, picture in zip("ab", pictures(), strict=False):
        (tmp_path / "examples" / name).mkdir(parents=True)
        for angle in range(3):
            picture.rotate(angle).save(tmp_path / "examples" / name / f"{angle}.jpg")
    assert tripod("teach", backbone, "examples", "-o", "new.onnx", "--device", "cpu", cwd=tmp_path).returncode == 0
    with Classifier(tmp_path / "new.onnx", device="cpu") as model:
        assert [[p["label"] for p in each["predictions"]] for each in model.classify(PHOTOS[:2])] == [["a"], ["b"]]
        assert len(model.embed(PHOTOS[0])[0]["embedding"]) == 2 * towers.SIZES["hidden_size"]


@pytest.mark.slow
def test_dinov2():
    check_vectors(hub.fetch("facebook/dinov2-small"))


@pytest.mark.slow
def test_siglip():
    # Near synonyms, so that the softmax is far from certain and an error would show.
    classes = ["cat", "kitten", "tabby cat", "coffee", "espresso", "astronaut", "woman", "rocket", "launch pad"]
    powers = np.exp(towers.own_logits(folder := hub.fetch("google/siglip-base-patch16-224"), pictures(), classes))
    with Classifier(folder, device=DEVICES, max_batch=2, batch_timeout=120) as model:
        for device in DEVICES:
            found = [each["scores"] for each in model.classify(PHOTOS, 0, device, classes=classes)]
            np.testing.assert_allclose(found, powers / powers.sum(axis=1, keepdims=True), atol=0.05)
