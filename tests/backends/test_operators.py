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
from tripod_backends.graph.lowering import OPERATORS

needs = pytest.mark.needs

REFUSED = set(Path(__file__).with_name("refused_cases.txt").read_text().split())
"""The cases that are refused at load. Every other must give the right answer."""


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=needs(name)) for name in ("opencl", "torch")])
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
    wanted = proto.graph.output[output]
    del proto.graph.input[1:], proto.graph.output[:]
    proto.graph.output.append(wanted)
    return proto


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_onnx_cases(cases, run, operator):
    passed, refused = set(), set()
    for case in cases:
        (inputs, outputs), *_ = case.data_sets
        if case.model.graph.node[0].op_type != operator or getattr(inputs[0], "dtype", None) != np.float32:
            continue
        try:
            for index in range(len(outputs) if operator == "Split" else 1):
                found = run(with_weights(case, index), np.asarray(inputs[0])[None])
                np.testing.assert_allclose(found[0], np.ravel(outputs[index]), rtol=1e-3, atol=1e-5, err_msg=case.name)
            passed.add(case.name)
        except UnsupportedModel as error:
            print(f"{case.name}: {error}")
            refused.add(case.name)
    assert refused == REFUSED & (passed | refused)
    assert passed or operator in ("Cast", "CastLike")  # Their cases hold no plain float32 input.
