"""ONNX Runtime on one provider, with every route by which it would move to the CPU closed."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tripod_backends.engines import ort_cache
from tripod_backends.engines.batches import in_fixed_batches
from tripod_backends.engines.sharing import Sharing, SharingSession, can_work_alone
from tripod_backends.errors import BackendError, OutOfMemory, Unavailable, UnsupportedModel, brief, means_out_of_memory
from tripod_backends.model import Batch, Model, Scores

CPU = "CPUExecutionProvider"
_WORTH_CACHING_BYTES = 32 << 20
_GET_LIBRARIES = 'it usually lacks matching CUDA or cuDNN libraries; run: pip install "onnxruntime-gpu[cuda,cudnn]"'

# Shape arithmetic sits on the CPU by design, and is made of these. The model's real work is not.
_SHAPE_OPERATORS = frozenset({
    "Add", "And", "Cast", "Ceil", "Concat", "Constant", "ConstantOfShape", "Div", "Equal", "Expand", "Floor",
    "Gather", "Greater", "Identity", "Less", "Max", "MemcpyFromHost", "MemcpyToHost", "Min", "Mod", "Mul", "Neg",
    "Not", "Or", "Range", "ReduceProd", "Reshape", "Shape", "Size", "Slice", "Split", "Sqrt", "Squeeze", "Sub",
    "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    threads: int = 1
    remedy: str | None = None
    """What to say if it fails to load, where the likely cause is known."""


def check_provider(name: str) -> None:
    if name not in onnxruntime.get_available_providers():
        raise Unavailable(
            f"this onnxruntime has no {name}; run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )


def create_session(
    source: str | bytes, provider: Provider, *, is_optimised: bool = False, save_to: Path | None = None
) -> Any:
    check_provider(provider.name)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions; logging them too would say each twice.
    options.intra_op_num_threads = provider.threads
    # Threads that spin between runs would take the cores from the decoders.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Smaller shares of work, so that a thread whose core a decoder has taken holds the others up less.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    if is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    if provider.name != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(
        source, options, providers=[(provider.name, dict(provider.options))], enable_fallback=0
    )
    session.disable_fallback()
    if session.get_providers()[0] != provider.name:
        remedy = provider.remedy or _GET_LIBRARIES
        raise Unavailable(f"ONNX Runtime could not load its {provider.name}: {remedy}")
    if provider.name != CPU:
        _refuse_work_on_cpu(session, provider)
    return session


def _refuse_work_on_cpu(session: Any, provider: Provider) -> None:
    stray = [
        f"{node.name} ({node.op_type})"
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == CPU
        for node in part.get_nodes()
        if node.op_type not in _SHAPE_OPERATORS
    ]
    if stray:
        raise UnsupportedModel(
            f"{provider.name} would leave these nodes to the CPU: {', '.join(stray)}; use --device cpu"
        )


@contextmanager
def translated(doing: str, otherwise: type[BackendError]) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        if means_out_of_memory(error):
            raise OutOfMemory(
                f"ONNX Runtime ran out of memory {doing}; raise --memory-limit or lower --max-batch"
            ) from error
        raise otherwise(f"ONNX Runtime failed {doing}: {brief(error)}") from error


class OrtSession(SharingSession):
    """ONNX Runtime on the CPU. Threads that take whole images use a second session, which has one thread."""

    engine = "onnxruntime"

    def __init__(self, model: Model, *, threads: int, max_batch: int) -> None:
        wanted = [threads, 1] if can_work_alone(model, threads, max_batch) else [threads]
        with translated(f"loading {model.name}", UnsupportedModel):
            sessions = self._open(model, [Provider(threads=count) for count in wanted])
            sharing = Sharing(threads, *(partial(_infer, model, each) for each in sessions))
            if not model.memo.measured_memory:  # One image for each thread and one for them all wakes both sessions.
                sharing.start(model.input.sample(min(max_batch, threads + 1)))()
        super().__init__(model, max_batch, sharing, translated)

    @staticmethod
    def _open(model: Model, providers: list[Provider]) -> list[Any]:
        source = model.onnx_path
        assert source is not None
        if model.weight_bytes >= _WORTH_CACHING_BYTES:
            # A graph that cannot be saved or read back runs as well from its source, which also reports any real fault.
            with suppress(Exception):
                if path := ort_cache.optimised(source, lambda to: create_session(str(source), Provider(), save_to=to)):
                    return [create_session(str(path), provider, is_optimised=True) for provider in providers]
        with ThreadPoolExecutor() as pool:
            return [*pool.map(partial(create_session, str(source)), providers)]


def _infer(model: Model, session: Any, batch: Batch) -> Scores:
    def run(part: Batch) -> Scores:
        (output,) = session.run(None, {model.input.name: model.input.tensor(part)})
        return np.asarray(output, np.float32).reshape(len(part), model.outputs)

    return in_fixed_batches(run, batch, model.fixed_batch)
