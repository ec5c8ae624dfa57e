"""ONNX's own cases for every operator that is lowered, on OpenCL and on torch.

A case's first input is the image; the rest are weights.
"""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tripod_backends import UnsupportedModel
from tripod_backends.graph import functions
from tripod_backends.graph.lowering import OPERATORS

needs, slow = pytest.mark.needs, pytest.mark.slow

REFUSED = set(Path(__file__).with_name("refused_cases.txt").read_text().split())
"""The cases that are refused at load. Every other must give the right answer."""

OF_TRUTH_VALUES = ("And", "Not", "Or", "Where")
# Each case of these builds many OpenCL programs, all of kernels that the other operators' cases cover.
COMPOSITE = {*functions.OPERATORS, "ConvTranspose", "GroupNormalization", "InstanceNormalization", "LpNormalization"}
# Each case on OpenCL builds programs of its own, so the quick run takes these few of an operator's, evenly spread.
QUICK_CASES = 3
SWEEPS = [
    *(pytest.param("torch", op, None, marks=needs("torch")) for op in sorted(OPERATORS)),
    *(pytest.param("opencl", op, QUICK_CASES, marks=needs("opencl")) for op in sorted({*OPERATORS} - COMPOSITE)),
    *(pytest.param("opencl", op, None, marks=[needs("opencl"), slow]) for op in sorted(OPERATORS)),
]


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


@pytest.fixture(scope="module")
def run(request):
    if request.param == "torch":
        from tests.support.torch_graphs import run

        return run
    from tests.support import opencl

    runtime = opencl.Guarded()
    return lambda proto, items: opencl.run(runtime, proto, items)[0]


def with_weights(case, output):
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for described, value in zip(list(proto.graph.input)[1:], case.data_sets[0][0][1:], strict=True):
        array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, described.name))
    if proto.graph.node[0].op_type == "Einsum":  # ONNX has no case of it in float32.
        proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for tensor in proto.graph.initializer:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    wanted = proto.graph.output[output]
    del proto.graph.input[1:], proto.graph.output[:]
    proto.graph.output.append(wanted)
    return proto


@pytest.mark.parametrize(("run", "operator", "most"), SWEEPS, indirect=["run"])
def test_onnx_cases(cases, run, operator, most):
    passed, refused = set(), set()
    dtypes = (
        ["float64"] if operator == "Einsum" else ["float32", "bool"] if operator in OF_TRUTH_VALUES else ["float32"]
    )
    own = [case for case in cases if case.model.graph.node[0].op_type == operator]
    own = [case for case in own if str(getattr(case.data_sets[0][0][0], "dtype", "")) in dtypes]
    if most and len(answered := [case.name for case in own if case.name not in REFUSED]) > most:
        kept = REFUSED | {answered[round(place)] for place in np.linspace(0, len(answered) - 1, most)}
        own = [case for case in own if case.name in kept]
    for case in own:
        (inputs, outputs), *_ = case.data_sets
        try:
            for index in range(len(outputs) if operator == "Split" else 1):
                found = run(with_weights(case, index), np.asarray(inputs[0], np.float32)[None])
                np.testing.assert_allclose(found[0], np.ravel(outputs[index]), rtol=1e-3, atol=1e-5, err_msg=case.name)
            passed.add(case.name)
        except UnsupportedModel as error:
            print(f"{case.name}: {error}")
            refused.add(case.name)
    assert refused == REFUSED & (passed | refused)
    assert passed or operator in ("Cast", "CastLike", "Equal")  # Their cases hold no plain float32 input.
