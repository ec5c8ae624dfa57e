"""Chooses the engine that runs a model on the CPU.

Each engine is imported only when it is chosen, so that no model's memory is charged for libraries that it does not use.
"""

import importlib.util
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial

from tripod_backends import host
from tripod_backends.errors import InferenceFailed, UnsupportedModel
from tripod_backends.model import Model
from tripod_backends.seam import Session
from tripod_backends.tolerance import differs, tolerance
from tripod_backends.variants import SMALL_MODEL_BYTES, Variant

Create = Callable[[int], Session]
"""Makes a session for a `max_batch`."""

_GET_OPENVINO = "pip install 'tripod-server[openvino]', or build the image with --build-arg OPENVINO=1"
# A model this quick waits for the decoders anyway, and waking threads for it would only take their cores.
_WORTH_THREADS_SECONDS = 0.001

ONNX_RUNTIME = Variant("onnxruntime", "ONNX Runtime")
KERNELS = Variant("opencl", "the OpenCL engine", slow_build=True)
OPENVINO = Variant("openvino", "OpenVINO", slow_build=True)


def variants_for(model: Model) -> list[Variant]:
    """Returns the engines that autotuning chooses between, the quickest to start first, or none if there is no choice.

    Below fp32 the engines round differently, so a move would change answers in the middle of a run.
    """
    is_open = model.engine == "auto" and model.precision == "fp32" and not model.quantised
    if not is_open or not model.onnx_path or model.tflite_path or model.weight_bytes < SMALL_MODEL_BYTES:
        return []
    return [ONNX_RUNTIME, KERNELS, *[OPENVINO] * bool(importlib.util.find_spec("openvino"))]


def engine_for(model: Model) -> Create:
    """Returns the function that creates a model's session, on any engine but OpenCL, which counts its own memory."""
    if model.tflite_path:
        return _lite(model)
    if model.engine == "torch" or (model.engine == "auto" and not model.onnx_path):
        return _torch(model)
    if not model.onnx_path:
        raise UnsupportedModel(f"{model.name} has no ONNX form, which {model.engine} needs; use --engine torch")
    if model.engine == "onnxruntime":
        if model.precision != "fp32":
            raise UnsupportedModel(f"ONNX Runtime has no {model.precision} on the cpu; use --engine openvino")
        return _onnx_runtime(model)
    if model.engine == "openvino" or model.precision != "fp32":
        try:
            return _open_vino(model)
        except ImportError as error:
            wish = "--engine openvino" if model.engine == "openvino" else f"{model.precision} on the cpu"
            raise UnsupportedModel(f"{wish} needs OpenVINO ({_GET_OPENVINO})") from error
    # OpenVINO is the faster at int8 with VNNI. Without it, and at fp32, it gains nothing.
    return _quantised(model) if model.quantised and host.has_vnni() else _onnx_runtime(model)


def _noting(create: Create, note: str, max_batch: int) -> Session:
    session = create(max_batch)
    session.notes = (note,)
    return session


def _quantised(model: Model) -> Create:
    plain = _onnx_runtime(model)

    try:
        faster = _open_vino(model)
    except ImportError:
        return partial(_noting, plain, f"OpenVINO would run int8 faster here; run: {_GET_OPENVINO}")

    def create(max_batch: int) -> Session:
        sample = model.input.sample(1)
        with closing(plain(1)) as reference:
            expected = reference.run(sample)
        try:
            session = faster(max_batch)
            if not differs(session.run(sample), expected, tolerance(quantised=True)):
                return session
            session.close()
            reason = "OpenVINO gives other scores"
        except (UnsupportedModel, InferenceFailed) as error:
            reason = str(error)
        return _noting(plain, f"runs on ONNX Runtime, because {reason}", max_batch)

    return create


def _lite(model: Model) -> Create:
    if model.engine != "auto" or model.precision != "fp32":
        raise UnsupportedModel(f"{model.name} runs only on LiteRT, as it is; leave --engine and --precision out")
    try:
        from tripod_backends.engines.litert import LiteSession
    except ImportError as error:
        raise UnsupportedModel("LiteRT is not installed; run: pip install 'tripod-server[tflite]'") from error
    return lambda max_batch: LiteSession(model, threads=host.compute_threads(), max_batch=max_batch)


def _open_vino(model: Model) -> Create:
    from tripod_backends.engines.open_vino.session import OpenVinoSession

    return lambda max_batch: OpenVinoSession(model, threads=host.compute_threads(), max_batch=max_batch)


def _onnx_runtime(model: Model) -> Create:
    from tripod_backends.engines.ort import OrtSession

    def create(max_batch: int) -> Session:
        if model.weight_bytes < SMALL_MODEL_BYTES:
            alone = OrtSession(model, threads=1, max_batch=max_batch)
            sample = model.input.sample(1)
            if min(timeit.repeat(lambda: alone.run(sample), number=1, repeat=3)) < _WORTH_THREADS_SECONDS:
                return alone
            alone.close()
        return OrtSession(model, threads=host.compute_threads(), max_batch=max_batch)

    return create


def _torch(model: Model) -> Create:
    """Creates sessions on torch.

    The ONNX form is preferred to the model's own module, since its batch norms are folded.
    """
    try:
        import torch
    except ImportError as error:
        raise UnsupportedModel("the torch engine is not installed; run: pip install 'tripod-server[torch]'") from error

    from tripod_backends.engines.pytorch import TorchSession, graph_pipeline, module_pipeline
    from tripod_backends.engines.torch_graph.module import program_for

    torch.set_num_threads(host.compute_threads())
    device = torch.device("cpu")

    def own(max_batch: int) -> Session:
        return TorchSession(module_pipeline(model, device), max_batch=max_batch)

    def lowered(max_batch: int) -> Session:
        try:
            return TorchSession(graph_pipeline(model, program_for(model), device), max_batch=max_batch)
        except UnsupportedModel as error:
            if not model.torch:
                raise
            reason = str(error).partition("; ")[0]
        return _noting(own, f"runs the model's own module, because {reason}", max_batch)

    return lowered if model.onnx_path else own
