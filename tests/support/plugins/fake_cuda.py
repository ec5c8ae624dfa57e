"""The real CUDA adapter on an absent card: NVML, torch.cuda and the CUDA provider are faked, and the CPU computes."""

import contextlib
import time
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.plugins.faults import lasting, once
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.cuda.context import Context

UUID = "GPU-11111111-2222-3333-4444-555555555555"
TOTAL_BYTES, FREE_BYTES, CONTEXT_BYTES = 16 << 30, 10 << 30, 300 << 20


def fake_nvml(patch, capability=(8, 6), driver="580.65", free_bytes=FREE_BYTES):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": None,
        "Shutdown": None,
        "SystemGetDriverVersion": driver,
        "DeviceGetCount": 1,
        "DeviceGetHandleByIndex": 0,
        "DeviceGetHandleByUUID": 0,
        "DeviceGetPciInfo": SimpleNamespace(domain=0, bus=1, device=0),
        "DeviceGetCudaComputeCapability": capability,
        "DeviceGetMemoryInfo": SimpleNamespace(total=TOTAL_BYTES, free=free_bytes),
        "DeviceGetUUID": UUID,
        "DeviceGetName": "Fake GPU",
        "DeviceGetUtilizationRates": SimpleNamespace(gpu=12),
    }
    for name, answer in answers.items():
        patch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    patch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: unsupported() if lasting("no-sensor") else 55)
    patch.setattr(pynvml, "nvmlDeviceGetMigMode", unsupported)
    patch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", unsupported)


def fake_runtimes(patch):
    """Returns what the fakes saw."""
    import onnxruntime
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    seen = SimpleNamespace(fractions=[], provider_options=[], replays=0, dead=False)

    def check_context():
        seen.dead = seen.dead or once("sticky")
        if seen.dead:
            error = RuntimeError("CUDA error: an illegal memory access was encountered")
            error.error_code = 700
            raise error

    class Queue:
        """A stream or an event. The CPU has finished by the time it is asked."""

        def __init__(self, *_, **__):
            self.wait_stream = self.record = lambda _: None

        def synchronize(self):
            check_context()
            time.sleep(0.2 * lasting("slow"))
            if once("oom"):
                raise torch.OutOfMemoryError("CUDA out of memory")

    class Graph(TorchDispatchMode):
        """Like a real graph, it replays tensor operations into the same buffers and runs no Python."""

        def __init__(self):
            super().__init__()
            self._steps = []

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation.__name__.startswith(("_local_scalar_dense", "item", "is_nonzero")):
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
            result = operation(*arguments, **(options or {}))
            self._steps.append((operation, arguments, options or {}, result))
            return result

        def replay(self):
            seen.replays += 1
            for operation, arguments, options, result in self._steps:
                for kept, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, providers, **more):
            self._cuda = providers[0][0] == "CUDAExecutionProvider"
            seen.provider_options.append(providers[0][1])
            super().__init__(source, options, providers=["CPUExecutionProvider"], **more)

        def get_providers(self):
            return ["CUDAExecutionProvider"] * (self._cuda and not lasting("no-cudnn")) + ["CPUExecutionProvider"]

        def get_provider_graph_assignment_info(self):
            return super().get_provider_graph_assignment_info() if lasting("on-cpu") else []

        def run_with_iobinding(self, *arguments):
            if once("provider"):
                seen.dead = True
                raise onnxruntime.capi.onnxruntime_pybind11_state.EPFail("CUDNN_STATUS_EXECUTION_FAILED")
            super().run_with_iobinding(*arguments)

    convolve = torch.nn.functional.conv2d
    fakes = {
        "init": lambda: None,
        "device_count": lambda: 1,
        "get_device_properties": lambda _: SimpleNamespace(uuid=UUID.removeprefix("GPU-")),
        "mem_get_info": lambda _: (FREE_BYTES - CONTEXT_BYTES, TOTAL_BYTES),
        "memory_reserved": lambda _: 0,
        "set_per_process_memory_fraction": lambda fraction, _: seen.fractions.append(fraction),
        "empty_cache": lambda: None,
        "synchronize": lambda _: None,
        "Stream": Queue,
        "Event": Queue,
        "stream": lambda _: contextlib.nullcontext(),
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
        "graph": lambda graph, **_: graph,
    }
    import torch._dynamo  # It reads the real classes as it loads.

    import tripod_backends.engines.pytorch  # noqa: F401

    for name, fake in fakes.items():
        patch.setattr(torch.cuda, name, fake)
    patch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    patch.setattr(torch.nn.functional, "conv2d", lambda *arguments: check_context() or convolve(*arguments))
    patch.setattr(Context, "device", property(lambda _: torch.device("cpu"), lambda *_: None), raising=False)
    patch.setattr(onnxruntime, "InferenceSession", Session)
    patch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    return seen


class Adapter(CudaAdapter):
    """For a server's child processes."""

    @classmethod
    def devices(cls):
        fake_nvml(pytest.MonkeyPatch(), driver="470.1" if lasting("old-driver") else "580.65")
        return super().devices()

    @classmethod
    def open(cls, selector, limits):
        cls.devices()
        fake_runtimes(pytest.MonkeyPatch())
        return super().open(selector, limits)
