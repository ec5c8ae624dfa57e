"""The real CUDA adapter on an absent card: NVML, torch.cuda and the CUDA provider are faked, and the CPU computes."""

import time
from functools import cache, partial
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.plugins.faults import lasting, once
from tripod_backends.cuda import cards
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.cuda.context import Context

UUID = "GPU-11111111-2222-3333-4444-555555555555"
TOTAL_BYTES, FREE_BYTES, CONTEXT_BYTES = 16 << 30, 10 << 30, 300 << 20


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def fake_nvml(patch, capability=(8, 6), driver="580.65", free_bytes=FREE_BYTES):
    answers = {
        "Init": None,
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
    patch.setattr(pynvml, "nvmlDeviceGetTemperatureV", lambda *_: unsupported() if lasting("no-sensor") else 55)
    for name in ("MigMode", "TotalEccErrors", "Temperature"):
        patch.setattr(pynvml, f"nvmlDeviceGet{name}", unsupported)
    patch.setattr(cards, "start_nvml", cache(cards.start_nvml.__wrapped__))


def fake_runtimes(patch, compiler=True):
    """Returns the card, which also holds what the fakes saw, and what a test may set.

    Without `compiler`, no compiled variant is offered, which saves the seconds that importing torch's compiler takes.
    """
    import torch

    if compiler:
        import torch._dynamo  # It reads the real classes as it loads.

    from tests.support.plugins.fake_streams import Card, Event, Graph
    from tripod_backends.cuda import loading  # Its annotations name the real classes.

    def check_context():
        card.touch()
        card.dead = card.dead or (once("sticky") and "an illegal memory access was encountered")
        if card.dead:
            error = RuntimeError(f"CUDA error: {card.dead}")
            error.error_code = 700
            raise error

    def on_wait():
        check_context()
        time.sleep(0.2 * lasting("slow"))
        if once("oom") or card.full:
            card.full = False
            raise torch.OutOfMemoryError("CUDA out of memory")

    def on_capture():
        if lasting("no-capture"):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    card = Card(on_wait)
    card.fractions, card.dead, card.full, card.on_capture = [], False, False, on_capture
    convolve = torch.nn.functional.conv2d
    fakes = {
        "init": lambda: None,
        "device_count": lambda: 1,
        "get_device_properties": lambda _: SimpleNamespace(uuid=UUID.removeprefix("GPU-")),
        "mem_get_info": lambda _: (FREE_BYTES - CONTEXT_BYTES, TOTAL_BYTES),
        "memory_reserved": lambda _: 0,
        "set_per_process_memory_fraction": lambda fraction, _: card.fractions.append(fraction),
        "empty_cache": card.touch,
        "synchronize": card.synchronize,
        "get_sync_debug_mode": lambda: card.sync_mode,
        "set_sync_debug_mode": partial(setattr, card, "sync_mode"),
        "Stream": card.new_stream,
        "Event": partial(Event, card),
        "stream": card.stream,
        "graph_pool_handle": object,
        "CUDAGraph": partial(Graph, card),
        "graph": card.graph,
    }
    for name, fake in fakes.items():
        patch.setattr(torch.cuda, name, fake)
    patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", card.clear_workspace, raising=False)
    card.pinned = set()
    patch.setattr(torch.Tensor, "pin_memory", lambda self: card.pinned.add(self.data_ptr()) or self)
    patch.setattr(torch.Tensor, "is_pinned", lambda self: self.data_ptr() in card.pinned)
    patch.setattr(torch.nn.functional, "conv2d", lambda *arguments: check_context() or convolve(*arguments))
    patch.setattr(Context, "device", property(lambda _: torch.device("cpu"), lambda *_: None), raising=False)
    _fake_provider(patch, card)
    if compiler:
        _fake_compiler(patch, card)
    else:
        offered = loading.variants_for
        patch.setattr(loading, "variants_for", lambda model: [each for each in offered(model) if not each.slow_build])
    return card


def _fake_compiler(patch, card):
    """Triton needs a card, so the graph that it would be given runs as it is."""
    card.compiled_sizes = []

    def compiled(graph, examples, **_):
        if lasting("no-compiler"):
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable")
        card.compiled_sizes.append(len(examples[-1]))
        return graph

    patch.setattr("torch._inductor.standalone_compile", compiled)


def _fake_provider(patch, card):
    """A run is queued on the stream that the session was given, and waited for unless its options say otherwise."""
    import onnxruntime

    card.provider_options, card.provider_runs = [], []
    card.arena_needed = lambda images: 0
    card.provider_cost = lambda images: 1e-3

    class Binding(onnxruntime.IOBinding):
        def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
            self.images = shape[0]
            super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, providers, **more):
            self._cuda, self._given = providers[0][0] == "CUDAExecutionProvider", providers[0][1]
            card.provider_options += [self._given] * self._cuda
            super().__init__(source, options, providers=["CPUExecutionProvider"], **more)

        def get_providers(self):
            return ["CUDAExecutionProvider"] * (self._cuda and not lasting("no-cudnn")) + ["CPUExecutionProvider"]

        def get_provider_graph_assignment_info(self):
            return super().get_provider_graph_assignment_info() if lasting("on-cpu") else []

        def io_binding(self):
            return Binding(self)

        def run_with_iobinding(self, binding, options=None):
            if once("provider"):
                card.dead = "unspecified launch failure"
                raise onnxruntime.capi.onnxruntime_pybind11_state.EPFail("CUDNN_STATUS_EXECUTION_FAILED")
            if card.arena_needed(binding.images) > int(self._given["gpu_mem_limit"]):
                raise RuntimeError("Available memory of 0 is smaller than requested bytes of 1")
            stream = card.streams.get(int(self._given.get("user_compute_stream", 0))) or card.new_stream()
            run = super().run_with_iobinding

            def work():
                run(binding)
                card.provider_runs.append(binding.images)
                card.seconds += card.provider_cost(binding.images)

            stream.put(work)
            if not (options and options.get_run_config_entry("disable_synchronize_execution_providers") == "1"):
                stream.finish()

    patch.setattr(onnxruntime, "InferenceSession", Session)
    patch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])


class Adapter(CudaAdapter):
    """For a server's child processes."""

    @classmethod
    def devices(cls):
        fake_nvml(pytest.MonkeyPatch(), driver="470.1" if lasting("old-driver") else "580.65")
        return super().devices()

    @classmethod
    def open(cls, selector, limits):
        cls.devices()
        fake_runtimes(pytest.MonkeyPatch(), compiler=False)
        return super().open(selector, limits)
