"""Which engine takes a quantised model on the CPU."""

import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import graph, node
from tripod_backends import ImageInput, Limits, Model, host
from tripod_backends.cpu.adapter import CpuAdapter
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
    monkeypatch.setitem(sys.modules, "tripod_backends.engines.open_vino", None)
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
    wrong = "tripod_backends.engines.open_vino.OpenVinoSession._infer"
    monkeypatch.setattr(wrong, lambda self, batch: np.zeros((len(batch), 5), np.float32))
    assert engine_and_notes(quantised(tmp_path)) == (
        "onnxruntime",
        "runs on ONNX Runtime, because OpenVINO gives other scores",
    )
