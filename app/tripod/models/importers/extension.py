"""Adds nodes to the end of an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tripod_backends.toolkit.onnx_files import default_opset


class Extension:
    """Appends nodes to a graph. Each method returns the name of the tensor that it makes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._opset = model.graph, default_opset(model)
        self._taken = {name for node in model.graph.node for name in node.output}
        self._taken |= {each.name for each in model.graph.initializer}

    def _new(self, wish: str) -> str:
        while wish in self._taken:
            wish += "_"
        self._taken.add(wish)
        return wish

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = self._new(name or f"tripod::{op}_{len(self._taken)}")
        self._graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, value: np.ndarray) -> str:
        self._graph.initializer.append(numpy_helper.from_array(value, self._new(f"tripod::{len(self._taken)}")))
        return self._graph.initializer[-1].name

    def mean(self, name: str, axes: list[int]) -> str:
        if self._opset < 18:
            return self.node("ReduceMean", name, axes=axes)
        return self.node("ReduceMean", name, self.constant(np.array(axes)))

    def rows(self, name: str, width: int) -> str:
        """Reshapes a tensor to [images, width], as float32."""
        return self.node("Cast", self.node("Reshape", name, self.constant(np.array([-1, width]))), to=TensorProto.FLOAT)

    def end(self, name: str) -> None:
        """Makes the named tensor the graph's only output."""
        del self._graph.output[:]
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
