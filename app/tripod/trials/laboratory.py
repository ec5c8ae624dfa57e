"""The worker process for trials, which can time and test a model as well as load it."""

import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tripod.worker.messages import Outcome
from tripod.worker.process import Worker
from tripod.worker.scores import outcomes
from tripod_backends import DeviceLost, ImageInput, Model
from tripod_backends.toolkit import relative_difference


class Laboratory(Worker):
    """A worker that serves no front, and runs its models only to time, test or tune them."""

    def seconds_per_image(self, key: str, images: int, seconds: float) -> float:
        resident = self._batcher.residents[key]
        batch = resident.load_request.model.input.sample(images)
        times: list[float] = []

        def measure() -> None:
            while sum(times) < seconds or len(times) < 2:
                started = time.perf_counter()
                resident.session.run(batch)
                times.append(time.perf_counter() - started)

        resident.thread.submit(measure).result()
        return float(np.median(times)) / images

    def best(self, key: str, images: list[bytes]) -> list[Outcome]:
        resident = self._batcher.residents[key]
        load_request = resident.load_request
        batch = np.frombuffer(bytearray().join(images), np.uint8).reshape(
            load_request.model.input.pixel_shape(len(images))
        )
        output = resident.thread.submit(resident.session.run, batch).result()
        return outcomes(output, load_request, [1] * len(images))

    def prove(self) -> None:
        """Load and run a small network, and raise `DeviceLost` if its scores differ from numpy's."""
        from onnx import TensorProto, helper, numpy_helper, save

        weights = np.random.default_rng(0).standard_normal((16, 3, 8, 8), np.float32)
        graph = helper.make_graph(
            [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Flatten", ["c"], ["y"])],
            "doctor",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 8, 8])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 16])],
            [numpy_helper.from_array(weights, "w")],
        )
        image = ImageInput(name="x", height=8, width=8)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "doctor.onnx")
            save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
            session = self.adapter.load(
                Model(name="a test network", input=image, outputs=16, onnx_path=path, max_batch=2)
            )
        pixels = image.sample(2)
        if relative_difference(session.run(pixels), np.einsum("nchw,ochw->no", image.tensor(pixels), weights)) > 1e-3:
            raise DeviceLost("a test network gave wrong scores; update the driver")

    def layers(self, model: Model) -> list[dict[str, Any]]:
        from tripod_backends.toolkit.kernels import time_launches

        adapter: Any = self.adapter
        return [
            dataclasses.asdict(each) for each in time_launches(adapter.runtime, model, adapter.policy, model.max_batch)
        ]

    def tune(self, model: Model) -> dict[str, Any]:
        from tripod.progress import progress_bar
        from tripod_backends.toolkit.kernels import tune

        adapter: Any = self.adapter
        with progress_bar(f"Tuning {adapter.device.id}", None) as advance:
            return dataclasses.asdict(tune(adapter.runtime, model, adapter.policy, model.max_batch, advance))
