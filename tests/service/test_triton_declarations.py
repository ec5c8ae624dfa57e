"""What config.pbtxt declares about tensors is honoured: torch's positions, data types and variable sizes."""

import json
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from pytest import approx

from tests.service.test_triton_repository import Client, add, three_outputs
from tests.support.pictures import flat
from tests.support.processes import serving
from tripod.models.triton import read_config

TENSOR = np.random.default_rng(1).integers(0, 256, (2, 3, 16, 16)).astype(np.float32)
MEANS = TENSOR.mean(axis=(2, 3))


def tensors(kind, *declared):
    """Each is a name, a type, dims and any further fields."""
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {" ".join(rest)} }}\n'
        for name, data_type, dims, *rest in declared
    )


def config(image, *outputs):
    return f"max_batch_size: 4\n{tensors('input', image)}{tensors('output', *outputs)}"


def settings_of(folder, text, source_format="torchscript"):
    (folder / "config.pbtxt").write_text(text)
    return read_config(folder).signature.settings(source_format)


@pytest.mark.parametrize(
    ("names", "scores", "kept"),
    [
        (["OUTPUT__0"], None, None),
        (["OUTPUT__1"], "OUTPUT__1", None),
        (["b__2", "a__0"], None, ("OUTPUT__2", "OUTPUT__0")),
        (["logits__3", "logits__1"], "OUTPUT__1", ("OUTPUT__3", "OUTPUT__1")),
        (["OUTPUT__1", "features"], None, ("OUTPUT__0", "OUTPUT__1")),
        (["a__b__1"], None, None),
    ],
)
def test_names_give_torchs_positions_only_if_all_of_them_do(tmp_path, names, scores, kept):
    found = settings_of(tmp_path, tensors("output", *((name, "FP32", [3]) for name in names)))
    assert (found.get("output"), found.get("keep_outputs")) == (scores, kept)


@pytest.mark.parametrize("first", [("FP32", [8, 4, 4]), ("INT64", [1])], ids=["a feature map", "a class number"])
def test_an_output_that_cannot_be_scores_is_not_taken_for_them(tmp_path, first):
    text = tensors("output", ("OUTPUT__0", *first), ("OUTPUT__1", "FP32", [5]))
    assert settings_of(tmp_path, text)["output"] == "OUTPUT__1"


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ([3, -1, -1], {"layout": "nchw"}),
        ([-1, -1, 3], {"layout": "nhwc"}),
        ([-1, 3, 32, -1], {"layout": "nchw", "size": (32, 224)}),
        ([-1, -1, -1], {}),
    ],
)
def test_a_variable_size_leaves_the_rest_of_the_shape_in_force(tmp_path, dims, expected):
    assert settings_of(tmp_path, tensors("input", ("x", "FP32", dims))) == expected


def channel_means():
    graph = helper.make_graph(
        [helper.make_node("GlobalAveragePool", ["x"], ["pooled"]), helper.make_node("Flatten", ["pooled"], ["y"])],
        "means",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "height", "width"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3])],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import torch

    class Triple(torch.nn.Module):
        def forward(self, images):
            means = images.float().mean((2, 3))
            return means, means * 2, means * 3

    folder = tmp_path_factory.mktemp("declarations")
    second = config(("INPUT__0", "UINT8", [3, -1, -1]), ("OUTPUT__1", "FP32", [-1]))
    gapped = config(
        ("INPUT__0", "FP32", [3, 16, 16]),
        ("logits__2", "FP32", [3], 'label_filename: "labels.txt"'),
        ("features__0", "FP32", [3]),
    )
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(Triple(), torch.from_numpy(TENSOR).byte())
        traced.save(add(folder, "second", second, "model.pt"))
        traced.save(add(folder, "gapped", gapped, "model.pt"))
    (folder / "gapped/labels.txt").write_text("red\ngreen\nblue\n")
    (folder / "gapped/tripod.toml").write_text('range = [0, 255]\nactivation = "none"')
    outputs = (
        ("scores", "FP16", [12], 'label_filename: "none.txt"'),
        ("means", "FP64", [3, -1, -1]),
        ("best", "FP32", [1]),
    )
    onnx.save(three_outputs(), add(folder, "typed", config(("gpu_0/data_0", "FP16", [3, 16, 16]), *outputs)))
    (folder / "typed/none.txt").write_text("\n".join("abcdefghijkl"))
    onnx.save(channel_means(), add(folder, "variable", config(("x", "FP32", [3, -1, -1]), ("y", "FP32", [3]))))
    with serving(folder, "--device", "cpu", "--grpc-port", 0, "--decode-memory", "16MiB") as running:
        assert running.health() == "ok", running.log
        yield running


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    client = Client(server, request.param)
    with client.own:
        yield client


def infer(client, model, name, tensor):
    datatype = {"float16": "FP16", "float32": "FP32", "uint8": "UINT8"}[tensor.dtype.name]
    given = client.module.InferInput(name, tensor.shape, datatype).set_data_from_numpy(tensor)
    return client.own.infer(model, [given])


def datatypes(client, model):
    found = client.own.get_model_metadata(model, **client.as_json)
    return {each["name"]: each["datatype"] for each in found["inputs"] + found["outputs"]}


@pytest.mark.needs("tritonclient", "grpc")
class TestServed:
    def test_output_1_alone_is_the_second_member_of_the_tuple(self, client, server):
        assert datatypes(client, "second") == {"INPUT__0": "UINT8", "OUTPUT__1": "FP32"}
        pixels = np.full((1, 3, 224, 224), 7, np.uint8)
        assert infer(client, "second", "INPUT__0", pixels).as_numpy("OUTPUT__1") == approx(np.full((1, 3), 14))
        with pytest.raises(client.module.InferenceServerException, match="ask for 'OUTPUT__1'"):
            client.infer("second", TENSOR, "OUTPUT__0", name="INPUT__0")

    def test_a_skipped_position_stays_skipped_and_the_labelled_output_holds_the_scores(self, client, server):
        result = infer(client, "gapped", "INPUT__0", TENSOR)
        assert result.as_numpy("logits__2") == approx(3 * MEANS, abs=1e-2)
        assert result.as_numpy("features__0") == approx(MEANS, abs=1e-2)
        predictions = server.classify(flat(5), model="gapped")["predictions"]
        assert {each["label"]: each["score"] for each in predictions} == approx({"red": 15, "green": 15, "blue": 15})

    def test_tensors_travel_in_the_declared_types_or_a_note_says_why_not(self, client, server):
        assert datatypes(client, "typed") == {
            "gpu_0/data_0": "FP16",
            "scores": "FP16",
            "means": "FP64",
            "best": "INT64",
        }
        assert [each["data_type"] for each in client.config("typed")["output"]][:2] == ["TYPE_FP16", "TYPE_FP64"]
        result = infer(client, "typed", "gpu_0/data_0", TENSOR.astype(np.float16))
        scores, means = result.as_numpy("scores"), result.as_numpy("means")
        assert (scores.dtype, means.dtype, means.shape) == (np.float16, np.float64, (2, 3, 2, 2))
        assert scores.tolist() == means.reshape(2, 12).astype(np.float16).tolist()
        assert "declares best as TYPE_FP32, but it is served as INT64" in server.log

    def test_fp16_outputs_can_be_asked_for_as_json(self, server):
        body = {"inputs": [{"name": "gpu_0/data_0", "datatype": "FP16", "shape": [1, 3, 16, 16], "data": [3] * 768}]}
        scores = server.post("/v2/models/typed/infer", json=body).json()["outputs"][0]
        assert (scores["datatype"], scores["data"]) == ("FP16", [3] * 12)

    def test_metadata_shows_variable_sizes(self, client):
        assert client.shapes("second") == {"INPUT__0": [-1, 3, -1, -1], "OUTPUT__1": [-1, -1]}
        assert client.shapes("typed")["means"] == [-1, 3, -1, -1]
        assert [*map(int, client.config("variable")["input"][0]["dims"])] == [3, -1, -1]

    @pytest.mark.parametrize("size", [(224, 224), (16, 16), (5, 300)])
    def test_a_variable_input_takes_any_size(self, client, size):
        pixels = np.random.default_rng(2).integers(0, 256, (2, 3, *size), np.uint8)
        means = pixels.mean(axis=(2, 3))
        assert infer(client, "variable", "x", pixels.astype(np.float32)).as_numpy("y") == approx(means, abs=0.01)
        assert infer(client, "second", "INPUT__0", pixels).as_numpy("OUTPUT__1") == approx(2 * means, abs=0.02)

    def test_only_the_variable_sizes_may_differ(self, client):
        with pytest.raises(client.module.InferenceServerException, match=r"send \[-1, 3, -1, -1\]"):
            infer(client, "variable", "x", np.zeros((1, 4, 8, 8), np.float32))
        with pytest.raises(client.module.InferenceServerException, match=r"send \[-1, 3, 16, 16\]"):
            infer(client, "gapped", "INPUT__0", np.zeros((1, 3, 8, 8), np.float32))


def test_a_position_past_the_last_output_is_refused():
    import torch

    from tripod.models.importers.torch_outputs import selected, wanted_outputs
    from tripod_backends import UnsupportedModel

    with pytest.raises(UnsupportedModel, match="no OUTPUT__1, since its last output is OUTPUT__0"):
        selected(torch.nn.Identity(), wanted_outputs("OUTPUT__1", ()))(torch.zeros(2, 3))


@pytest.mark.needs("grpc")
def test_another_size_names_the_cpu_and_has_a_memory_limit(server):
    side, path = 1500, "/v2/models/variable/infer"
    shape, size = [1, 3, 224, 225], 3 * 224 * 225
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [2] * size}]}
    answer = server.post(path, json=body).json()
    assert (answer["outputs"][0]["data"], answer["parameters"]) == ([2, 2, 2], {"device": "cpu", "fallback": False})
    given = {"name": "INPUT__0", "datatype": "UINT8", "shape": [1, 3, side, side]}
    head = json.dumps({"inputs": [given | {"parameters": {"binary_data_size": 3 * side * side}}]}).encode()
    refused = server.post(
        "/v2/models/second/infer",
        content=head + bytes(3 * side * side),
        headers={"Inference-Header-Content-Length": str(len(head))},
    )
    assert (refused.status_code, "--decode-memory" in refused.text) == (413, True)
