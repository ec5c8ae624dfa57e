"""A Triton repository as it is, asked by Triton's own clients over both transports."""

import codecs
import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from pytest import approx

from tests.support import graphs
from tests.support.pictures import encoded
from tests.support.processes import serving
from tests.support.triton import grpc_client
from tripod.errors import UserError
from tripod.models.triton import read_config

pytestmark = pytest.mark.needs("tritonclient", "grpc")

TENSOR = np.random.default_rng(0).uniform(0, 255, (3, 3, 16, 16)).astype(np.float32)
MEANS = TENSOR.reshape(3, 3, 2, 8, 2, 8).mean(axis=(3, 5)).reshape(3, 12)
INPUT = "gpu_0/data_0"

BATCHED = f"""
# Most of this is nothing to Tripod.
name: "batched"
platform: "onnxruntime_onnx"
max_batch_size : 4
input [ {{ name: "{INPUT}" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, 16, 16 ] }} ]
output [
  {{ name: "means", data_type: TYPE_FP32, dims: [3, 2, 2] }},
  {{ name: "scores", data_type: TYPE_FP32, dims: 12, label_filename: "étiquettes.txt" }},
  {{ name: "best", data_type: TYPE_INT64, dims: [1] }}
]
dynamic_batching {{ preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100 }}
instance_group [ {{ count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }}, {{ kind: KIND_CPU }} ]
parameters: {{ key: "mode" value: {{ string_value: "a" "b" }} }}
optimization {{ execution_accelerators {{ gpu_execution_accelerator : [ {{ name : "tensorrt" }} ] }} }}
model_warmup # [ none
[ ]
metric_tags {{ key: "a[0]" value: 'b [#' }}
"""
BARE = f"""
max_batch_size: 0
default_model_filename: "net.bin"
input {{ name: "{INPUT}" data_type: TYPE_FP32 dims: [3, 16, 16] reshape {{ shape: [1, 3, 16, 16] }} }}
output {{ name: "scores" data_type: TYPE_FP32 dims: [12] label_filename: "short.txt" reshape {{ shape: [1, 12] }} }}
"""
WHOLE = f"""
input {{ name: "{INPUT}" data_type: TYPE_FP32 dims: [-1, 3, 16, 16] }}
output {{ name: "scores" data_type: TYPE_FP32 dims: [-1, 12] }}
"""
TORCH = """
backend: "pytorch"
max_batch_size: 8
input [ { name: "INPUT__0" data_type: TYPE_FP32 dims: [3, 16, 16] } ]
output [ %s ]
"""


def three_outputs():
    proto = graphs.quadrants()
    proto.graph.node.append(graphs.node("ArgMax", "scores", "best", axis=1))
    proto.graph.output.append(helper.make_tensor_value_info("means", TensorProto.FLOAT, ["n", 3, 2, 2]))
    proto.graph.output.append(helper.make_tensor_value_info("best", TensorProto.INT64, ["n", 1]))
    return proto


def add(folder, name, config, file="model.onnx"):
    (folder / name / "1").mkdir(parents=True)
    if config:
        (folder / name / "config.pbtxt").write_text(config)
    return folder / name / "1" / file


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    import torch

    class Pair(torch.nn.Module):
        def forward(self, images):
            means = torch.nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)
            return means, means[:, :2] * 2

    folder = tmp_path_factory.mktemp("repository")
    onnx.save(three_outputs(), add(folder, "batched", BATCHED))
    (folder / "batched/étiquettes.txt").write_text("".join(f"class {index}\n" for index in range(12)))
    add(folder, "bare", BARE, "net.bin").write_bytes(graphs.quadrants(batch=1).SerializeToString())
    (folder / "bare/short.txt").write_bytes("0, zero\r\n\r\ntwo\r\n".encode("utf-16"))
    onnx.save(graphs.quadrants(), add(folder, "whole", WHOLE))
    onnx.save(three_outputs(), add(folder, "unconfigured", None))
    outputs = [f'{{ name: "OUTPUT__{n}" data_type: TYPE_FP32 dims: [{size}] }}' for n, size in enumerate((12, 2))]
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(Pair(), torch.from_numpy(TENSOR))
        traced.save(add(folder, "script", TORCH % outputs[0], "model.pt"))
        traced.save(add(folder, "pair", TORCH % ", ".join(outputs[::-1]), "model.pt"))
        traced.save(folder / "loose.pt")
    (folder / "loose.toml").write_text("size = 16")
    with serving(folder, "--device", "cpu", "--grpc-port", 0) as server:
        assert server.health() == "ok", server.log
        yield server


class Client:
    """Hides how the two clients differ."""

    def __init__(self, server, transport):
        self.module = grpc_client() if transport == "grpc" else importlib.import_module("tritonclient.http")
        self.own = self.module.InferenceServerClient(
            f"127.0.0.1:{server.grpc_port if transport == 'grpc' else server.port}"
        )
        self.as_json = {"as_json": True} if transport == "grpc" else {}

    def infer(self, model, tensor, *outputs, name=INPUT, **options):
        given = self.module.InferInput(name, tensor.shape, "FP32").set_data_from_numpy(tensor)
        wanted = [self.module.InferRequestedOutput(each, **options) for each in outputs]
        return self.own.infer(model, [given], outputs=wanted or None)

    def shapes(self, model):
        found = self.own.get_model_metadata(model, **self.as_json)
        return {each["name"]: [*map(int, each["shape"])] for each in found["inputs"] + found["outputs"]}

    def config(self, model):
        found = self.own.get_model_config(model, **self.as_json)
        return found.get("config", found)


@pytest.fixture(params=["http", "grpc"])
def client(repository, request):
    client = Client(repository, request.param)
    with client.own:
        yield client


def test_a_request_gets_the_outputs_that_it_names_or_all(client):
    assert client.shapes("batched") == {
        INPUT: [-1, 3, 16, 16],
        "scores": [-1, 12],
        "means": [-1, 3, 2, 2],
        "best": [-1, 1],
    }
    assert client.config("batched")["max_batch_size"] == 4
    for result in (client.infer("batched", TENSOR), client.infer("batched", TENSOR, "best", "scores", "means")):
        assert result.as_numpy("scores") == approx(MEANS, abs=1e-3)
        assert result.as_numpy("means") == approx(MEANS.reshape(3, 3, 2, 2), abs=1e-3)
        assert (result.as_numpy("best").dtype, result.as_numpy("best")[:, 0].tolist()) == (np.int64, [*MEANS.argmax(1)])
    assert client.infer("batched", TENSOR, "means").as_numpy("scores") is None
    with pytest.raises(client.module.InferenceServerException, match="ask for 'scores', 'means', 'best'"):
        client.infer("batched", TENSOR, "other")


def test_json_and_binary_outputs_mix(repository):
    client = Client(repository, "http")
    given = client.module.InferInput(INPUT, TENSOR.shape, "FP32").set_data_from_numpy(TENSOR)
    wanted = [client.module.InferRequestedOutput(name, name != "best") for name in ("means", "best", "scores")]
    result = client.own.infer("batched", [given], outputs=wanted)
    assert result.as_numpy("scores") == approx(result.as_numpy("means").reshape(3, 12))
    assert result.get_output("best")["data"] == [*MEANS.argmax(1)]


def test_the_label_file_names_the_classes_on_every_protocol(client, repository):
    best = client.infer("batched", TENSOR, "scores", class_count=2).as_numpy("scores")
    assert (best.shape, best[0, 0].decode().split(":")[2]) == ((3, 2), f"class {MEANS[0].argmax()}")
    predictions = repository.classify(encoded(), model="batched", top_k=20)["predictions"]
    assert {each["label"] for each in predictions} == {f"class {index}" for index in range(12)}
    assert sum(each["score"] for each in predictions) == approx(1), "the other outputs entered the softmax"
    assert repository.get("/v1/models/batched").json()["placements"][0]["max_batch"] == 4


def test_a_label_file_is_read_line_for_line_as_triton_reads_it(repository):
    predictions = repository.classify(encoded(), model="bare", top_k=12)["predictions"]
    assert [each["label"] for each in sorted(predictions, key=lambda each: each["index"])[:4]] == [
        "0, zero",
        "1",
        "two",
        "3",
    ]
    assert "3 lines for 12 classes" in repository.log


def test_without_a_config_the_float_outputs_are_kept(client):
    assert [*client.shapes("unconfigured")] == [INPUT, "scores", "means"]
    assert client.infer("unconfigured", TENSOR, "means").as_numpy("means").ravel() == approx(MEANS.ravel(), abs=1e-3)


def test_a_max_batch_size_of_0_leaves_the_shapes_as_declared(client):
    assert client.shapes("bare") == {INPUT: [3, 16, 16], "scores": [12]}
    assert client.config("bare").get("max_batch_size", 0) == 0
    assert [*map(int, client.config("bare")["input"][0]["dims"])] == [3, 16, 16]
    assert client.infer("bare", TENSOR[0]).as_numpy("scores") == approx(MEANS[0], abs=1e-3)
    assert client.infer("bare", TENSOR[0], "scores", class_count=3).as_numpy("scores").shape == (3,)
    assert client.shapes("whole") == {INPUT: [-1, 3, 16, 16], "scores": [-1, 12]}
    for count in (1, 3):
        assert client.infer("whole", TENSOR[:count]).as_numpy("scores") == approx(MEANS[:count], abs=1e-3)


@pytest.mark.parametrize("model", ["script", "pair", "loose"])
def test_torchscript_answers_to_tritons_names(client, model):
    assert client.infer(model, TENSOR, "OUTPUT__0", name="INPUT__0").as_numpy("OUTPUT__0") == approx(MEANS, abs=1e-3)
    assert client.infer(model, TENSOR, "scores", name="images").as_numpy("scores") == approx(MEANS, abs=1e-3)
    assert [*client.shapes(model)][:2] == (["images", "scores"] if model == "loose" else ["INPUT__0", "OUTPUT__0"])


def test_torchscripts_second_output(client):
    assert client.infer("pair", TENSOR, name="INPUT__0").as_numpy("OUTPUT__1") == approx(2 * MEANS[:, :2], abs=1e-3)


def test_statistics_count_requests_images_and_batches(client):
    def read():
        (found,) = client.own.get_inference_statistics("whole", "1", **client.as_json)["model_stats"]
        counts = {name: int(each.get("count", 0)) for name, each in found["inference_stats"].items()}
        batched = sum(
            int(each["batch_size"]) * int(each["compute_infer"]["count"]) for each in found.get("batch_stats", ())
        )
        return found, np.array([counts["success"], counts["fail"], int(found.get("inference_count", 0)), batched])

    before = read()[1]
    client.infer("whole", TENSOR)
    with pytest.raises(client.module.InferenceServerException):
        client.infer("whole", TENSOR, "other")
    found, after = read()
    assert (after - before).tolist() == [1, 1, 3, 3]
    assert 0 < int(found["inference_stats"]["compute_infer"]["ns"]) < int(found["inference_stats"]["success"]["ns"])
    assert len(client.own.get_inference_statistics(**client.as_json)["model_stats"]) == 7


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("cp1252"),
        lambda text: text.replace(" ", "\t").replace("\tto\tTripod", "").encode().rstrip(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "config.pbtxt").write_text(BATCHED)
    clean = read_config(tmp_path)
    (tmp_path / "config.pbtxt").write_bytes(saved(BATCHED))
    assert read_config(tmp_path) == clean and clean.signature.max_batch_size == 4


@pytest.mark.parametrize(
    "text", ["name: “pets”", "input [ {", "a {" * 5000, "#" * (2 << 20)], ids=lambda text: text[:9]
)
def test_a_bad_config_is_named(tmp_path, text):
    (tmp_path / "config.pbtxt").write_text(text)
    with pytest.raises(UserError, match=r"config\.pbtxt"):
        read_config(tmp_path)
