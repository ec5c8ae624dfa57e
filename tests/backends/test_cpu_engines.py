"""Which engine takes a quantised model on the CPU, how engines share its threads, and rounding to bf16."""

import sys
import threading
from contextlib import closing
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod_backends import ImageInput, Limits, Model, host
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.engines.sharing import Sharing
from tripod_backends.tolerance import relative_difference

pytestmark = pytest.mark.needs("openvino")

IMAGE = ImageInput(name="x", height=8, width=8)
WEIGHTS = np.random.default_rng(0).integers(-60, 60, (5, 3, 8, 8), np.int8)


def quantised(folder, last="Identity"):
    nodes = [
        node("QuantizeLinear", "x one zero", "q"),
        node("DequantizeLinear", "q one zero", "a"),
        node("DequantizeLinear", "w step", "b"),
        node("Conv", "a b", "c"),
        node("Flatten", "c", "d"),
        node(last, "d", "y"),
    ]
    constants = {"one": np.float32(1), "zero": np.uint8(0), "w": WEIGHTS, "step": np.float32(2**-16)}
    path = graphs.save(folder, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 5]}, constants))
    return Model(name="m", input=IMAGE, outputs=5, onnx_path=path, quantised=True)


def engine_and_notes(model):
    pixels = IMAGE.sample(3)
    with closing(CpuAdapter.open("cpu", Limits()).load(model)) as session:
        expected = np.einsum("nhwc,ochw->no", pixels / 2**16, WEIGHTS)
        assert relative_difference(session.run(pixels), expected) < 1e-3
        return session.engine, " ".join(session.notes)


@pytest.mark.parametrize(("vnni", "engine"), [(True, "openvino"), (False, "onnxruntime")])
def test_openvino_takes_int8_only_with_vnni(tmp_path, monkeypatch, vnni, engine):
    monkeypatch.setattr(host, "has_vnni", lambda: vnni)
    model = quantised(tmp_path)
    assert engine_and_notes(model) == (engine, "")
    assert engine_and_notes(replace(model, quantised=False)) == ("onnxruntime", "")


def test_a_missing_openvino_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "has_vnni", lambda: True)
    monkeypatch.setitem(sys.modules, "tripod_backends.engines.open_vino.session", None)
    engine, notes = engine_and_notes(quantised(tmp_path))
    assert engine == "onnxruntime"
    assert "tripod-server[openvino]" in notes


def test_a_graph_that_openvino_refuses_still_runs_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "has_vnni", lambda: True)
    engine, notes = engine_and_notes(quantised(tmp_path, last="MemcpyToHost"))
    assert engine == "onnxruntime"
    assert "because OpenVINO failed loading m" in notes
    assert "MemcpyToHost" in notes


def test_openvino_is_not_trusted_unless_it_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "has_vnni", lambda: True)
    wrong = "tripod_backends.engines.open_vino.session._Streams._once"
    monkeypatch.setattr(wrong, lambda self, batch: np.zeros((len(batch), 5), np.float32))
    assert engine_and_notes(quantised(tmp_path)) == (
        "onnxruntime",
        "runs on ONNX Runtime, because OpenVINO gives other scores",
    )


def test_a_free_thread_starts_the_next_batch_and_a_lone_image_gets_them_all():
    next_has_started = threading.Event()

    def alone(part):
        if part[0] == 0:
            assert next_has_started.wait(30)
        if part[0] == 4:
            next_has_started.set()
        return part

    with closing(Sharing(2, together=np.negative, alone=alone)) as sharing:
        first, second = sharing.start(np.arange(4)), sharing.start(np.array([4]))
        assert [*first(), *second()] == [0, 1, 2, 3, 4]
        assert sharing.start(np.array([5]))().tolist() == [-5]
        assert sharing.start(np.array([5, 6, 7]))().tolist() == [5, 6, -7]


def test_too_few_images_for_the_threads_share_them_even_behind_a_batch():
    released = threading.Event()

    def alone(part):
        assert released.wait(30)
        return part

    with closing(Sharing(4, together=np.negative, alone=alone)) as sharing:
        started = [sharing.start(np.array(batch)) for batch in ([1, 2, 3, 4], [5], [6, 7])]
        released.set()
        assert [collect().tolist() for collect in started] == [[1, 2, 3, 4], [5], [-6, -7]]


@pytest.mark.parametrize("engine", ["ort.OrtSession", "open_vino.session.OpenVinoSession"])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_overlapping_batches_keep_their_own_scores(tmp_path, engine, threads):
    model = graphs.network_model(tmp_path)
    batches = [model.input.sample(images, seed=images) for images in (20, 1, 7, 2, 3)]
    with closing(resolve_name(f"tripod_backends.engines.{engine}")(model, threads=threads, max_batch=20)) as session:
        for pixels, collect in zip(batches, [*map(session.start, batches)], strict=True):
            assert relative_difference(collect(), graphs.network_scores(model.input.tensor(pixels))) < 1e-3


def in_bf16(values):
    return values.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)).astype(np.float32)


def test_rounding_to_bf16_leaves_no_offset_where_a_bias_cancels_steady_inputs(tmp_path):
    rng = np.random.default_rng(0)
    steady, weights = in_bf16(rng.uniform(5, 20, 64)), rng.standard_normal((32, 64, 1, 1), np.float32)
    bias = 1 - weights[..., 0, 0] @ steady
    constants = {"faint": np.full((64, 3, 1, 1), 1e-6, np.float32), "steady": steady, "w": weights, "bias": bias}
    nodes = [node("Conv", "x faint steady", "a"), node("Relu", "a", "b"), node("Conv", "b w bias", "c")]
    nodes += [node("GlobalAveragePool", "c", "d"), node("Flatten", "d", "y")]
    path = graphs.save(tmp_path, proto=graph(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 32]}, constants))
    model = Model(name="m", input=IMAGE, outputs=32, onnx_path=path)
    bf16 = resolve_name("tripod_backends.engines.open_vino.bf16")
    core = bf16.openvino.Core()
    rounded = core.read_model(path)

    def scores():
        compiled = core.compile_model(rounded, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return compiled([IMAGE.tensor(IMAGE.sample(1))])[0]

    exact = scores()
    bf16.round_convolutions(core, rounded, model, threads=1)
    nearest = (in_bf16(weights) - weights)[..., 0, 0] @ steady + in_bf16(bias) - bias
    assert np.abs(scores() - exact).mean() < 0.25 * np.abs(nearest).mean()
    stored = [each.get_data() for each in rounded.get_ops() if each.get_type_name() == "Constant"]
    floats = [values for values in stored if values.dtype == np.float32]
    assert len(floats) == 4 and all(np.array_equal(values, in_bf16(values)) for values in floats)
