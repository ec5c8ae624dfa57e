"""Loads one model on a card, in any variant, within the budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch

from tripod_backends.cuda import sizing
from tripod_backends.cuda.capture import CaptureFailed
from tripod_backends.cuda.context import Context
from tripod_backends.cuda.ledger import Ledger
from tripod_backends.cuda.streaming import StreamedSession
from tripod_backends.cuda.variants import BENCHMARKED, COMPILED, ORT_CHANNELS_LAST, OWN_MODULE
from tripod_backends.engines.managed import ManagedSession
from tripod_backends.engines.pytorch import Pipeline, graph_pipeline, module_pipeline
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_graph.module import program_for
from tripod_backends.errors import InferenceFailed, OutOfMemory, UnsupportedModel
from tripod_backends.graph.lowering import Program
from tripod_backends.load_state import RestartRequired
from tripod_backends.model import Model
from tripod_backends.seam import Session
from tripod_backends.tolerance import differs, tolerance
from tripod_backends.variants import Variant


class Fitter:
    """Loads the variants of one model. It keeps what it has read and converted, since a model is loaded repeatedly."""

    def __init__(self, model: Model, context: Context, ledger: Ledger) -> None:
        self._model, self._context, self._ledger = model, context, ledger

    def load(self, variant: Variant, max_batch: int, *, one_size: bool = False) -> Session:
        """Loads a variant, halving `max_batch` until the model fits. With `one_size`, no smaller batch is warmed."""
        model, fixed_bytes = self._model, sizing.needed_bytes(self._model, 0)
        max_batch = self._ledger.budget.largest_batch(
            model.name,
            fixed_bytes=fixed_bytes,
            bytes_per_image=sizing.needed_bytes(model, 1) - fixed_bytes,
            wanted=max_batch,
        )
        load = self._on_torch if variant.engine == "torch" else self._on_onnx_runtime
        while True:
            try:
                with _cudnn_benchmark(variant in BENCHMARKED):
                    return load(variant, max_batch, one_size)
            except OutOfMemory:
                if max_batch == 1:
                    raise
            # Out here the error is gone, and with it the frames that held the last attempt's tensors.
            self._context.release_cache()
            max_batch //= 2

    @cached_property
    def _program(self) -> Program:
        return program_for(self._model)

    def _on_torch(self, variant: Variant, max_batch: int, one_size: bool) -> Session:
        model, context, notes = self._model, self._context, []
        before_bytes = context.torch_bytes()
        if variant in OWN_MODULE:
            pipeline = module_pipeline(model, context.device)
            if reason := _try_channels_last(pipeline):
                notes.append(f"runs channels first, because {reason}")
        else:
            pipeline = graph_pipeline(model, self._program, context.device)
        sizes = [max_batch] if one_size else sizing.buckets(max_batch)
        if variant == COMPILED:
            pipeline.compile(sizing.compiled_sizes(sizes))
        session = StreamedSession(pipeline, context, engine=variant.engine, sizes=sizes)
        if not model.memo.short_lived and (reason := self._try_graphs(variant, session)):
            notes.append(f"runs eagerly, without CUDA graphs, because {reason}")
        # A capture empties the cache, and a full batch takes back the part that it needs.
        session.run(model.input.sample(max_batch))
        # The allocator's cap has already held the model within what was free.
        size_bytes = min(max(model.weight_bytes, context.torch_bytes() - before_bytes), self._ledger.budget.free_bytes)
        self._ledger.reserve(model.name, size_bytes)
        session.notes = notes
        return ManagedSession(session, on_close=partial(_release, context, self._ledger, size_bytes, 0))

    def _try_graphs(self, variant: Variant, session: StreamedSession) -> str | None:
        memo = self._model.memo
        try:
            return dict(memo.failed_captures).get(variant.name) or session.capture()
        except CaptureFailed as error:
            memo = replace(memo, failed_captures=(*memo.failed_captures, (variant.name, str(error))))
            raise RestartRequired(
                f"{self._model.name} needs a new worker, without CUDA graphs: {error}", memo
            ) from error

    @cached_property
    def _source(self) -> str | bytes:
        try:
            from tripod_backends.cuda.ort_bound import source_for
        except ImportError as error:
            raise UnsupportedModel(
                f"ONNX Runtime failed to import ({error}); run: pip install 'tripod-server[cuda]'"
            ) from error
        return source_for(self._model)

    def _on_onnx_runtime(self, variant: Variant, max_batch: int, one_size: bool) -> Session:
        """Loads a variant on ONNX Runtime.

        When memory runs out it first enlarges the arenas, then drops the sessions for smaller batches, and last lowers
        the batch size.
        """
        model = self._model
        wanted = sizing.buckets(max_batch) if model.fixed_batch else sizing.session_sizes(max_batch)
        sizes = wanted = [max_batch] if one_size else wanted
        room_bytes, factor = self._ledger.budget.free_bytes - sizing.staging_bytes(model, max_batch), 1
        while True:
            estimates = {
                images: sizing.engine_bytes(model, images)
                for images in ([model.fixed_batch] if model.fixed_batch else sizes)
            }
            most, spare = room_bytes / sum(estimates.values()), len(estimates) > 1
            arenas = {images: int(size_bytes * min(factor, most)) for images, size_bytes in estimates.items()}
            try:
                if most >= 1 or not spare:
                    session = self._in_arenas(variant, sizes, arenas)
                    break
            except OutOfMemory:
                if factor >= most and not spare:
                    raise
            self._context.release_cache()
            sizes, factor = (sizes, 2 * factor) if factor < most else ([max_batch], 1)
        if sizes != wanted:
            session.notes = [f"runs every batch as {max_batch} images, for want of memory; raise --memory-limit"]
        return session

    def _in_arenas(self, variant: Variant, sizes: Sequence[int], arenas: dict[int, int]) -> Session:
        source = self._source
        from tripod_backends.cuda.ort_bound import BoundModule, provider_for

        model, context = self._model, self._context
        own_bytes = sum(arenas.values())
        size_bytes = own_bytes + sizing.staging_bytes(model, max(sizes))
        self._ledger.reserve(model.name, size_bytes, outside_torch_bytes=own_bytes)
        release = partial(_release, context, self._ledger, size_bytes, own_bytes)
        try:
            provider = provider_for(model, context, channels_last=variant == ORT_CHANNELS_LAST)
            with translated(f"loading {model.name}", UnsupportedModel):
                module = BoundModule(model, source, provider, arenas)
                pipeline = Pipeline(module, model, context.device, fixed_batch=model.fixed_batch)
            return ManagedSession(
                StreamedSession(pipeline, context, engine=variant.engine, sizes=sizes), on_close=release
            )
        except BaseException:
            release()
            raise


@contextmanager
def _cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Sets the process-wide `cudnn.benchmark` switch for the length of one load.

    torch reads it only when a thread first meets a convolution's shape, and keeps that thread's choice. A session meets
    all its shapes as it loads, on its own thread, so the switch never reaches the sessions that answer meanwhile.
    """
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = False


def _release(context: Context, ledger: Ledger, size_bytes: int, outside_torch_bytes: int) -> None:
    ledger.release(size_bytes, outside_torch_bytes=outside_torch_bytes)
    context.release_cache()


def _try_channels_last(pipeline: Pipeline) -> str | None:
    """Moves a model below fp32 to channels-last memory, which tensor cores prefer.

    Returns the reason if the model refuses that layout, as one that calls view() may.
    """
    model = pipeline.model
    if model.precision == "fp32" or model.input.layout != "nchw":
        return None
    sample = model.input.sample(2)
    with translated(f"warming {model.name}", UnsupportedModel):
        expected = pipeline.run(sample)
    try:
        with translated("with channels last", InferenceFailed):
            pipeline.channels_last = True
            pipeline.module.to(memory_format=torch.channels_last)
            if differs(pipeline.run(sample), expected, tolerance(model.precision)):
                raise InferenceFailed("its scores change with channels last")
    except InferenceFailed as error:
        pipeline.channels_last = False
        pipeline.module.to(memory_format=torch.contiguous_format)
        return str(error)
    return None
