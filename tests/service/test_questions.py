"""Embeddings, min_score, classes, regions, warnings and heat maps, on models with known answers."""

import base64
import io
import os
import signal

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support import graphs
from tests.support.pictures import COLOURS, encoded, flat, means, photo, picture
from tests.support.processes import serving
from tripod import Classifier, RequestError, UserError

NETWORK = 'range = [0, 1]\nresize = "squash"\n'


def labels(result):
    return [each["label"] for each in result["predictions"]]


def features(image):
    """Of `graphs.network`: its head has more outputs than inputs here, and so can be undone."""
    tensor = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
    vector = np.linalg.lstsq(graphs.network_weights(classes=40)["w3"], graphs.network_scores(tensor, classes=40)[0])[0]
    return vector / np.linalg.norm(vector)


@pytest.mark.needs("opencl")
def test_every_device_embeds_and_a_dead_one_is_failed_over(tmp_path):
    path, image = graphs.save(tmp_path, "net", graphs.network(classes=40), NETWORK), picture(width=32, height=32)
    with serving(path, "--device", "opencl", "--fallback", "cpu") as server:
        assert server.get("/v1/models/net").json()["embedding"] == {"tensor": "g", "size": 16}
        files = [("f", ("a.png", encoded(image))), ("f", ("b.txt", b"text"))]
        for device in ("cpu", "opencl:0"):
            good, bad = server.post("/v1/embed", files=files, params={"device": device}).json()["results"]
            assert (good["name"], good["device"], bad["error"]["code"]) == ("a.png", device, "not_an_image")
            np.testing.assert_allclose(good["embedding"], features(image), atol=1e-4)
        assert len(server.classify(encoded(image), top_k=0)["scores"]) == 40
        os.kill(server.device("opencl:0")["pid"], signal.SIGKILL)
        (result,) = server.post("/v1/embed", content=encoded(image)).json()["results"]
        assert result["device"] == "cpu" and result["fallback"]
        np.testing.assert_allclose(result["embedding"], features(image), atol=1e-4)


def test_the_embedding_setting_names_a_tensor_or_says_there_is_none(tmp_path):
    for name, value in [("map", '"b"'), ("off", "false"), ("typo", '"bb"')]:
        graphs.save(tmp_path, name, graphs.network(), f"{NETWORK}embedding = {value}")
    graphs.save(tmp_path, "backbone", graphs.network(), f'{NETWORK}activation = "none"')
    with serving(tmp_path, "--device", "cpu") as server:
        found = {
            name: server.post(f"/v1/embed?model={name}", content=flat(99)).json()
            for name in ("map", "off", "typo", "backbone")
        }
        own = np.array(server.classify(flat(99), model="backbone", top_k=0)["scores"])
        assert "has no classes" in server.post("/v1/classify?model=backbone", content=flat(99)).json()["warnings"][0]
    assert len(found["map"]["results"][0]["embedding"]) == 16
    assert 'embedding = "TENSOR"' in found["off"]["detail"] and "the nearest is 'b'" in found["typo"]["detail"]
    np.testing.assert_allclose(found["backbone"]["results"][0]["embedding"], own / np.linalg.norm(own), atol=1e-6)


@pytest.mark.needs("torch", "onnxscript")
@pytest.mark.slow
def test_a_torch_module_gives_the_features_of_its_onnx_form(tmp_path):
    import asyncio
    from dataclasses import replace

    import timm
    import torch

    from tripod.models.prepare import prepare
    from tripod_backends import Limits
    from tripod_backends.cpu.adapter import CpuAdapter

    torch.save((module := timm.create_model("test_resnet", num_classes=7).eval()).state_dict(), tmp_path / "m.pth")
    model = asyncio.run(prepare("m", str(tmp_path / "m.pth"), [{"architecture": "timm:test_resnet"}])).model
    adapter, pixels = CpuAdapter.open("cpu", Limits()), model.input.sample(2)
    with torch.no_grad():
        expected = module.forward_head(module.forward_features(torch.from_numpy(model.input.tensor(pixels))), True)
    for form in (model, replace(model, onnx_path=None)):
        np.testing.assert_allclose(adapter.load(form).run(pixels)[:, 7:], expected, atol=1e-4)


def test_min_score_and_classes_in_the_url_the_json_and_the_form(server):
    assert labels(server.classify(encoded(), min_score=215)) == ["red ↘", "green ↘", "red ↖"]
    assert server.classify(encoded(), min_score=250)["predictions"] == []
    asked = {"classes": ["Blue ↖", "green ↗", "1"], "min_score": 30}
    body = {"images": [base64.b64encode(encoded()).decode()], **asked}
    for response in [
        server.post("/v1/classify", content=encoded(), params=asked),
        server.post("/v1/classify", content=encoded(), params={**asked, "classes": "Blue ↖, green ↗,1"}),
        server.post("/v1/classify", json=body),
        server.post("/v1/classify", files={"image": encoded()}, data=asked),
    ]:
        assert "warnings" not in response.json()
        assert [each["index"] for each in response.json()["results"][0]["predictions"]] == [5, 8]
    assert server.classify(encoded(), classes=["8", "5"], top_k=0)["scores"] == pytest.approx([40, 200], abs=8)


def test_a_models_own_min_score_is_the_default(tmp_path):
    with Classifier(graphs.save(tmp_path, settings=f"{graphs.PLAIN_SETTINGS}min_score = 50"), device="cpu") as model:
        assert [len(each["predictions"]) for each in model.classify([flat(49), flat(50)])] == [0, 5]
        assert len(model.classify(flat(49), min_score=0)[0]["predictions"]) == 5
        with pytest.raises(RequestError, match="no class 'cat'"):
            model.classify(flat(1), classes=["cat"])


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"min_score": "nan"}, "give a number"),
        ({"min_score": [1]}, "give a number"),
        ({"classes": "gren ↗"}, "the nearest is 'green ↗'"),
        ({"classes": []}, "a class is empty"),
        ({"classes": [{}]}, "is not text"),
        ({"classes": [str(n) for n in range(1001)]}, "the limit is 1000"),
        ({"region": "1,2,3"}, "four numbers"),
        ({"region": [0, 0, 1e400, 1]}, "four numbers"),
        ({"region": [0.1, 0.1, 0.5, 0.5]}, "not as fractions"),
        ({"region": [96, 0, 5, 5]}, "which is 96 x 64"),
        ({"region": [[0, 0, 5, 5]] * 257}, "257 regions"),
        ({"region": [[0, 0, 5, 5]] * 5000}, "may hold 256 regions"),
        ({"region": ["0,0,5,5"] * 5000}, "5000 regions"),
        ({"classes": [str(n) for n in range(20_000)]}, "may hold 1000 classes"),
        ({"classes": ['a, "b": [c,' * 10] * 1000}, "has no class"),
        ({"images": [""] * 20_000}, "may hold 256 images"),
        ({"notes": {"images": [0] * 20_000}}, "too many values under 'notes'"),
    ],
)
def test_a_bad_parameter_names_its_cause(server, asked, cause):
    asked = {key: str(value) if "inf" in str(value) else value for key, value in asked.items()}
    response = server.post("/v1/classify", json={"images": [base64.b64encode(encoded()).decode()], **asked})
    assert response.status_code in (400, 413) and cause in response.json()["detail"]


def test_an_unknown_parameter_is_named(server):
    warnings = server.post("/v1/classify?crop=1&regions=2", files={"f": encoded()}, data={"x": "1"}).json()["warnings"]
    assert ["'crop'" in warnings[0], "did you mean region?" in warnings[1], "'x'" in warnings[2]] == [True] * 3
    assert server.post("/v1/embed?top_k=3", content=encoded()).status_code == 400  # It has labels and no features.


def test_regions_are_of_the_upright_image_and_fail_alone(server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = encoded(picture().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95, subsampling=0)
    regions = [[48, 0, 48, 32], [500, 0, 9, 9], [-20, 32, 68, 99], [0, 0, 96, 64]]
    before = server.metric('tripod_stage_seconds_count{stage="decode"')
    query = {"top_k": 0, "region": [",".join(map(str, each)) for each in regions]}
    results = server.post("/v1/classify", files=[("f", encoded()), ("f", sideways)], params=query).json()["results"]
    assert server.metric('tripod_stage_seconds_count{stage="decode"') == before + 2
    assert [each["region"] for each in results] == regions * 2
    for right, outside, clipped, whole in (results[:4], results[4:]):
        np.testing.assert_allclose(right["scores"], means([COLOURS[1]] * 4), atol=3)
        np.testing.assert_allclose(clipped["scores"], means([COLOURS[2]] * 4), atol=3)
        np.testing.assert_allclose(whole["scores"], means(), atol=8)
        assert "outside the image" in outside["error"]["detail"]


def test_a_small_region_of_a_large_jpeg_keeps_its_detail(server):
    large = Image.new("RGB", (2048, 2048), "grey")
    large.paste(Image.fromarray((np.indices((16, 16)).sum(axis=0) % 2 * 255).astype(np.uint8)), (1000, 500))
    png = server.post("/v1/preview?region=1000,500,16,16", content=encoded(large, "JPEG", quality=98)).content
    assert np.asarray(Image.open(io.BytesIO(png))).std() > 120


def test_python_takes_pillows_images_and_numpys_frames(probe):
    frame, cmyk = np.asarray(picture()), picture().convert("CMYK")
    with Classifier(probe, device="cpu") as model:
        results = model.classify([picture(), frame, cmyk, frame[:, ::-1][:, ::-1], frame / 255], top_k=0)
        assert len(model.classify(frame)) == 1 and len(model.classify(np.stack([frame] * 3))) == 3
        (part,) = model.classify(picture(), top_k=0, region=np.array([0, 0, 48, 32]))
    for result in results[:4]:
        np.testing.assert_allclose(result["scores"], means(), atol=8)
    assert "give uint8 pixels" in results[4]["error"]["detail"]
    assert part["region"] == [0, 0, 48, 32] and part["scores"] == means([COLOURS[0]] * 4).tolist()


@pytest.mark.parametrize(
    ("field", "cause"), [("classes", "1000 classes"), ("region", "256 regions"), ("a", "256 images")]
)
def test_a_form_with_too_many_fields_is_told_which(server, field, cause):
    response = server.post("/v1/classify", files={"image": encoded()}, data={field: ["1"] * 3000})
    assert (response.status_code, cause in response.json()["detail"]) == (413, True)


@pytest.mark.needs("pandas")
def test_python_takes_arrays_and_series_of_images(probe, tmp_path):
    import pandas as pd

    paths = [tmp_path / f"{grey}.png" for grey in (1, 2, 3)]
    for path in paths:
        path.write_bytes(flat(int(path.stem)))
    table = pd.DataFrame({"path": [*map(str, paths)], "bytes": [*map(flat, (1, 2, 3))]}, index=[9, 5, 7])
    frames = pd.Series([np.full((8, 8, 3), grey, np.uint8) for grey in (1, 2, 3)])
    arrays = np.array(paths), table["path"].to_numpy(str), table["path"].astype("string"), table[["path"]]
    with Classifier(probe, device="cpu") as model:
        for images in (table["path"], table["bytes"], pd.Index(table["path"]), frames, *arrays):
            assert [round(each["scores"][0]) for each in model.classify(images, top_k=0)] == [1, 2, 3]
        assert len(model.classify(bytearray(flat(1)), classes=np.array([0, 1]))[0]["predictions"]) == 2
        assert model.classify(table["path"][:0]) == model.classify(np.array([])) == []
        found, missing = model.classify(pd.Series([paths[0], np.nan]))
        assert (found["name"], missing["error"]["code"]) == (str(paths[0]), "not_an_image")
        with pytest.raises(UserError, match="only the column"):
            model.classify(table)


def test_the_heat_is_where_the_class_is_read(server):
    answer = server.post("/v1/explain", content=encoded(), params={"class": "blue ↙"}).json()
    heat = np.array(answer["heat"])
    assert (answer["prediction"]["index"], answer["device"], heat.max(), heat[:2].max()) == (10, "cpu", 1, 0)
    assert heat[4:, :4].max() == 1 and heat[:, 6:].max() == 0
    overlay = server.post("/v1/explain", content=encoded(), headers={"Accept": "image/png"})
    assert Image.open(io.BytesIO(overlay.content)).size == (16, 16) and overlay.headers["Tripod-Device"] == "cpu"
    assert "one image" in server.post("/v1/explain", files=[("f", encoded())] * 2).json()["detail"]


@pytest.mark.slow
def test_a_cup_in_one_corner_is_found_there():
    scene = Image.open(photo("brick.png")).convert("RGB")
    scene.paste(Image.open(photo("coffee.png")).crop((100, 0, 500, 400)).resize((200, 200)), (32, 280))
    with serving("--device", "cpu") as server:
        answer = server.post("/v1/explain", content=encoded(scene)).json()
    heat = np.array(answer["heat"])
    assert answer["prediction"]["label"] == "espresso"
    assert heat[4:, :4].max() == 1 and heat[4:, :4].sum() > heat.sum() / 2
