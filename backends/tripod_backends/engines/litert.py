"""A TensorFlow Lite file on its own runtime, for the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tripod_backends.engines.batches import check_batch, in_fixed_batches
from tripod_backends.errors import InferenceFailed, UnsupportedModel, brief
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Session


class LiteModel:
    """Runs a TensorFlow Lite file.

    It takes and gives real numbers whatever the file's own types are, except that a uint8 input takes its bytes.
    """

    def __init__(self, path: Path, threads: int) -> None:
        try:
            self._interpreter = Interpreter(str(path), num_threads=threads)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise UnsupportedModel(
                f"LiteRT cannot open it ({brief(error, 300)}); copy it again, or use only built-in operators"
            ) from error
        self.inputs: list[dict[str, Any]] = self._interpreter.get_input_details()
        self.outputs: list[dict[str, Any]] = self._interpreter.get_output_details()

    def last_operator(self) -> str:
        """Returns the graph's last operator, leaving out those that only change the type or the shape."""
        names = [each["op_name"] for each in self._interpreter._get_ops_details()]
        moves = ("DELEGATE", "QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE")
        return next((str(name) for name in reversed(names) if name not in moves), "")

    def run(self, tensor: np.ndarray, output: int = 0) -> np.ndarray:
        given, wanted = self.inputs[0], self.outputs[output]
        if np.issubdtype(given["dtype"], np.signedinteger):
            (scale, zero), limits = given["quantization"], np.iinfo(given["dtype"])
            tensor = (np.rint(tensor / np.float32(scale or 1)) + zero).clip(limits.min, limits.max)
        try:
            self._interpreter.set_tensor(given["index"], tensor.astype(given["dtype"]).reshape(given["shape"]))
            self._interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise InferenceFailed(f"LiteRT failed: {brief(error)}") from error
        values, (scale, zero) = self._interpreter.get_tensor(wanted["index"]).astype(np.float32), wanted["quantization"]
        return np.asarray((values - zero) * (scale or 1), np.float32)


class LiteSession(Session):
    engine = "litert"

    def __init__(self, model: Model, *, threads: int, max_batch: int) -> None:
        assert model.tflite_path is not None
        self.max_batch, self._model, self._lite = max_batch, model, LiteModel(model.tflite_path, threads)

    def run(self, batch: Batch) -> Scores:
        model = self._model
        check_batch(model, batch, self.max_batch)
        return in_fixed_batches(
            lambda part: self._lite.run(model.input.tensor(part)).reshape(len(part), -1), batch, model.fixed_batch
        )

    def close(self) -> None:
        del self._lite
