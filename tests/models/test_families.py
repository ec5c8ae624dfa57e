"""Every classifier family of transformers and timm agrees with its library's own pipeline, or is refused by name.

The export to ONNX is left out, for time: the importer proves each against torch, and keeps to torch if it differs.
"""

import contextlib
import json
import shutil
import warnings

import numpy as np
import pytest
from PIL import Image

from tests.support.outputs import as_module
from tests.support.pictures import encoded, photo
from tripod import UserError
from tripod.images.decode import decode
from tripod.images.limits import DecodeLimits
from tripod.models.importers.hints import hub_hints
from tripod.models.importers.processor_defaults import DEFAULTS
from tripod.models.importers.processors import derive
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("torch", "timm", "transformers")

PHOTOS = [Image.open(photo(name)).convert("RGB") for name in ("chelsea.png", "coffee.png")]
PHOTOS.append(PHOTOS[0].transpose(Image.Transpose.ROTATE_90))


def pytest_generate_tests(metafunc):
    """Lists the families only for a run that takes the slow tests, since the libraries take long to import."""
    if "family" not in metafunc.fixturenames:
        return
    if "not slow" in metafunc.config.option.markexpr:
        metafunc.parametrize("family", ["unlisted"])
        return
    import timm
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    is_timm = metafunc.function is test_timm
    metafunc.parametrize("family", timm.list_modules() if is_timm else [*MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES])


@pytest.fixture(autouse=True)
def _no_export(monkeypatch):
    monkeypatch.setattr("tripod.models.importers.torch_export._export", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("logging.disable", lambda _: None)
    with warnings.catch_warnings(action="ignore"):
        yield


def assert_agrees(folder, preprocess, forward):
    import torch

    from tests.support.families import imported
    from tripod_backends.engines.pytorch import module_pipeline

    prepared = imported(folder)
    image, limits = prepared.model.input, DecodeLimits()
    data = b"".join(decode(encoded(each), prepared.framing, limits, limits.memory_bytes) for each in PHOTOS)
    pixels = np.frombuffer(bytearray(data), np.uint8).reshape(image.pixel_shape(len(PHOTOS)))
    expected = torch.stack([preprocess(each) for each in PHOTOS])
    levels = np.abs(image.tensor(pixels) - expected.numpy()) / np.reshape(image.scale, (-1, 1, 1))
    assert levels.mean() < 0.5
    with torch.no_grad():
        classes = prepared.metadata.outputs
        found = module_pipeline(as_module(prepared.model, classes), torch.device("cpu")).run(pixels[:1])[:, :classes]
        assert relative_difference(found, forward(expected[:1]).numpy()) < 0.03


@pytest.mark.slow
def test_transformers(family, tmp_path):
    from tests.support.families import REFUSED, save_transformers

    pipeline = save_transformers(family, tmp_path)
    with pytest.raises(UserError, match=REFUSED[family]) if family in REFUSED else contextlib.nullcontext():
        assert_agrees(tmp_path, *pipeline)
    shutil.rmtree(tmp_path)


def test_a_processor_that_never_applies_its_mean_is_not_given_one(tmp_path):
    from tests.support.families import save_transformers

    pipeline = save_transformers("mobilevit", tmp_path)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["image_mean"] == [0.5] * 3
    assert_agrees(tmp_path, *pipeline)


@pytest.mark.slow
def test_timm(family, tmp_path):
    from tests.support.families import save_timm

    assert_agrees(tmp_path, *save_timm(family, tmp_path))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_defaults_for_hosts_without_transformers_are_the_librarys(kind):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")()
    ((_, stated),) = hub_hints({}, {"image_processor_type": f"{kind}ImageProcessor"}, [])
    derived = derive(lambda picture: processor(picture, return_tensors="np")["pixel_values"][0], stated)
    assert {key: derived.get(key) for key in stated} == stated
