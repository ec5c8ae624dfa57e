"""Tripod's own OpenCL kernels as an engine of the cpu, through a driver that runs them on the processor."""

from tripod_backends.budget import Budget
from tripod_backends.errors import Unavailable, UnsupportedModel
from tripod_backends.model import Model
from tripod_backends.opencl.adapter import OpenClAdapter
from tripod_backends.opencl.discovery import inventory
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.seam import Session

_NO_DRIVER = (
    "no OpenCL driver for the processor is installed; for kernels that are usually faster than ONNX Runtime's, "
    "install PoCL (on Debian or Ubuntu: apt-get install pocl-opencl-icd)"
)


class KernelEngine:
    """The OpenCL adapter on the processor. Its buffers count against the cpu's own budget."""

    def __init__(self, budget: Budget) -> None:
        try:
            found = inventory()
        except Unavailable as error:
            raise Unavailable(_NO_DRIVER) from error
        problems = []
        # One driver may be listed and unable to compile, while the next one works.
        for device in (each for each in found if each.kind == "cpu"):
            try:
                if device.problem:
                    raise Unavailable(device.problem)
                self._adapter = OpenClAdapter(device, Runtime(found[device], budget))
                return
            except Unavailable as error:
                problems.append(str(error))
        raise Unavailable(problems[0] if problems else _NO_DRIVER)

    def load(self, model: Model) -> Session:
        if model.precision != "fp32":
            raise UnsupportedModel(
                f"Tripod's OpenCL kernels have no {model.precision} on the cpu; use --engine openvino"
            )
        return self._adapter.load(model)
