"""ONNX files as people have them: each loads unedited, or is refused with the cause."""

import asyncio
import os
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.support import architectures, graphs
from tests.support.graphs import PLAIN_SETTINGS, graph, node, quadrants
from tests.support.importing import prepared
from tests.support.pictures import COLOURS, encoded, means
from tripod import Classifier, UserError
from tripod.models.external import external_files, read_onnx
from tripod.models.prepare import prepare


def with_second_output():
    proto = quadrants()
    proto.graph.output.insert(0, onnx.helper.make_tensor_value_info("means", TensorProto.FLOAT, ["n", 3, 2, 2]))
    return proto


def with_weights_as_inputs():
    proto = quadrants(batch=1, opset=7)
    proto.ir_version = 3
    for each in proto.graph.initializer:
        proto.graph.input.insert(0, onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    return proto


def with_batch_in_a_constant():
    proto = quadrants(batch=4)
    proto.graph.node[-1].output[0] = "flat"
    proto.graph.node.append(node("MatMul", "rows flat", "scores"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype=np.float32), "rows"))
    return proto


SHAPES = {
    "batch-1-in-reshape": (quadrants(batch=1), "", means()),
    "hidden-batch": (quadrants(shape=[1, 12]), "", means()),
    "batch-4": (quadrants(batch=4), "", means()),
    "batch-in-a-constant": (with_batch_in_a_constant(), "", means()),
    "opset-6": (quadrants(opset=6), "", means()),
    "nhwc": (quadrants(layout="nhwc"), "", means()),
    "uint8": (quadrants(dtype=TensorProto.UINT8, layout="nhwc"), "", means()),
    "float16": (quadrants(dtype=TensorProto.FLOAT16), "", means()),
    "n-c-1-1": (quadrants(shape=[-1, 12, 1, 1]), "", means()),
    "c-only": (quadrants(batch=1, shape=[12]), "", means()),
    "grey": (quadrants(channels=1), "", COLOURS @ [0.299, 0.587, 0.114]),
    "two-outputs": (with_second_output(), "", means()),
    "weights-as-inputs": (with_weights_as_inputs(), "", means()),
    "bgr": (quadrants(), 'channel_order = "bgr"', means(COLOURS[:, ::-1])),
    "offset": (quadrants(), "label_offset = 4", means()[4:]),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("opencl", marks=pytest.mark.needs("opencl"))])
def server(request, tmp_path_factory):
    from tests.support.processes import serving

    folder = tmp_path_factory.mktemp("models")
    for name, (proto, settings, _) in SHAPES.items():
        prepared(graphs.save(folder, name, proto, PLAIN_SETTINGS + settings))
    with serving(folder, "--device", request.param) as running:
        yield running


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("images", [1, 3, 9])
def test_any_shape_of_model_takes_any_number_of_images(server, name, images):
    response = server.post("/v1/classify", params={"model": name, "top_k": 0}, files=[("f", encoded())] * images)
    scores = [each["scores"] for each in response.json()["results"]]
    assert scores == pytest.approx(np.tile(SHAPES[name][2], (images, 1)), abs=8)


def test_a_batch_is_freed_only_where_that_is_proved(tmp_path):
    freed = prepared(graphs.save(tmp_path, "a", quadrants(batch=1)))
    assert (freed.model.fixed_batch, "batch" in freed.metadata.repairs[0]) == (None, True)
    assert prepared(graphs.save(tmp_path, "b", with_batch_in_a_constant())).model.fixed_batch == 4


WHOLE = graphs.network().SerializeToString()
TEXT_MODEL = graph(
    [node("Identity", "ids", "y")], {"ids": (["n", 128], TensorProto.INT64)}, {"y": (["n", 128], TensorProto.INT64)}
)
SEGMENTER = graph([node("Relu", "x", "y")], {"x": ["n", 3, 8, 8]}, {"y": ["n", 3, 8, 8]})


@pytest.mark.parametrize(
    ("content", "settings", "mention"),
    [
        (None, "", "does not exist"),
        (b"", "", "empty"),
        (WHOLE[: len(WHOLE) // 2], "", "truncated|damaged|incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "", "git lfs"),
        (b"<!DOCTYPE html><html>", "", "web page"),
        (TEXT_MODEL.SerializeToString(), "", "image"),
        (SEGMENTER.SerializeToString(), "", "vector|scores"),
        (WHOLE, 'input = "data"', "'x'| x\\b"),
        (WHOLE, 'labels = ["a", "b"]', "2 labels.*10 outputs"),
        (WHOLE, 'labels = "nowhere.txt"', "nowhere.txt"),
        (WHOLE, "size = [64, 64]", "32"),
        (WHOLE, "chanel_order = 1", "did you mean 'channel_order'"),
        (WHOLE, "std = [0, 1, 1]", "above 0"),
        (WHOLE, "range = [0, 1", "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_cause(tmp_path, content, settings, mention):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    (tmp_path / "model.toml").write_text(settings)
    with pytest.raises(UserError, match=re.compile(mention, re.IGNORECASE)):
        prepared(tmp_path / "model.onnx")


def test_external_data_is_found_wherever_a_graph_can_hold_a_tensor(tmp_path):
    def stored(name):
        (tmp_path / name).write_bytes(np.float32([7]).tobytes())
        place = [onnx.StringStringEntryProto(key="location", value=name)]
        return onnx.TensorProto(
            name=name, dims=[1], data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL", external_data=place
        )

    proto = graphs.quadrants()
    proto.graph.node.append(graphs.node("Constant", "", "a", value=stored("attribute")))
    proto.graph.node.append(graphs.node("If", "a", "b", then_branch=onnx.GraphProto(initializer=[stored("branch")])))
    proto.functions.add().node.append(graphs.node("Constant", "", "c", value=stored("function")))
    proto.graph.sparse_initializer.add(values=stored("sparse"))
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    assert [each.name for each in external_files(path)] == ["attribute", "branch", "function", "sparse"]
    assert read_onnx(path).functions[0].node[0].attribute[0].t.raw_data == np.float32([7]).tobytes()


def test_external_data_is_read_only_inside_the_folder(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    path = folder / "a.onnx"
    onnx.save(graphs.network(), path, save_as_external_data=True, location="weights")
    assert prepared(path).metadata.weight_bytes > 10_000
    (folder / "weights").rename(tmp_path / "weights")
    with pytest.raises(UserError, match="weights"):
        prepared(path)
    proto = onnx.load(path, load_external_data=False)
    for entry in (entry for each in proto.graph.initializer for entry in each.external_data if entry.key == "location"):
        entry.value = "../weights"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(UserError, match="outside"):
        prepared(path)


def test_other_frameworks_describe_their_own_preprocessing(tmp_path):
    yolo = prepared(graphs.save(tmp_path, "yolo", architectures.ultralytics_like(softmax=True), None))
    assert (yolo.labels, yolo.activation, yolo.model.input.bias, yolo.notes) == (
        ["ant", "bee", "cat"],
        "none",
        (0,) * 3,
        [],
    )
    keras = prepared(graphs.save(tmp_path, "keras", architectures.keras_like(), None))
    assert (keras.model.input.layout, keras.model.input.scale, keras.recipe.origins["range"]) == (
        "nhwc",
        (1,) * 3,
        "graph",
    )


def test_guesses_are_announced(tmp_path):
    notes = " ".join(prepared(graphs.save(tmp_path, "a", graphs.network(classes=1000), None)).notes)
    assert "guessed" in notes and "--labels imagenet" in notes
    assert prepared(tmp_path / "a.onnx", labels="imagenet", recipe="caffe").notes == []


def test_one_logit_gets_a_sigmoid(tmp_path):
    path = graphs.save(tmp_path, "a", graphs.network(classes=1), None)
    with Classifier(path, device="cpu") as classifier:
        assert 0 < classifier.classify(encoded())[0]["predictions"][0]["score"] < 1


def test_the_cache_is_keyed_by_content_shared_safely_and_rebuilt(tmp_path):
    path = graphs.save(tmp_path, "a", quadrants(gain=7))

    async def twice():
        return await asyncio.gather(prepare("a", str(path)), prepare("a", str(path)))

    first, second = (each.model for each in asyncio.run(twice()))
    assert first == second
    assert sorted(os.listdir(tmp_path)) == ["a.onnx", "a.toml"]
    whole = first.onnx_path.read_bytes()
    first.onnx_path.write_bytes(whole[:-1] + b"x")
    assert replace(prepared(path).model, name="a").onnx_path.read_bytes() == whole
    assert prepared(graphs.save(tmp_path, "a", quadrants(gain=8))).model.onnx_path != first.onnx_path
