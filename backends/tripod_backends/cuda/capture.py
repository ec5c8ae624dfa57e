"""Captures a pipeline as CUDA graphs."""

import warnings
from collections.abc import Sequence

import torch

from tripod_backends.cuda.capture_lock import CAPTURE_LOCK
from tripod_backends.engines.pytorch import Pipeline
from tripod_backends.engines.torch_errors import translated
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory

Graphs = dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]]
"""For each batch size, its graph and the tensor that a replay writes. The next replay of any may overwrite that."""


class CaptureFailed(DeviceLost):
    """Capturing a CUDA graph failed, and only a new process can use the card again.

    Up to torch 2.11, a failed capture leaks its pool and leaves the allocator capturing.
    """


def capture(pipeline: Pipeline, tensor: torch.Tensor, sizes: Sequence[int], stream: torch.cuda.Stream) -> Graphs:
    """Captures a CUDA graph for each batch size, reading the first images of `tensor`.

    Call it after warm-up on `stream`. Of its errors, only `DeviceLost` leaves the process unable to use the card.
    """
    graphs: Graphs = {}
    # The outer stream context puts the thread's stream back, which a failed capture does not.
    with CAPTURE_LOCK.alone(), torch.inference_mode(), torch.cuda.stream(stream):
        _rehearse(pipeline, tensor[: min(sizes)])
        pool = torch.cuda.graph_pool_handle()
        # Destroying any graph frees cuBLAS's workspaces for its stream, which other models' graphs would still use.
        # Dropped now, they are made again inside this pool; dropped after, they stay this pool's alone.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            for size in sorted(sizes, reverse=True):
                graphs[size] = _captured(pipeline, tensor[:size], pool, stream)
        except BaseException:
            graphs.clear()
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
    return graphs


def _rehearse(pipeline: Pipeline, tensor: torch.Tensor) -> None:
    """Runs the model once with synchronising forbidden, to find a model that cannot be captured.

    Unlike a failed capture, this does no harm. torch's debug mode applies to the whole process.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        with translated("in a run that may not wait for the card", InferenceFailed):
            pipeline.forward(tensor)
    except InferenceFailed as error:
        if "synchronizing" not in str(error.__cause__):
            raise
        raise InferenceFailed("it waits for the card between its steps, as traced shape arithmetic does") from error
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _captured(
    pipeline: Pipeline, tensor: torch.Tensor, pool: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph, doing = torch.cuda.CUDAGraph(), "capturing a graph"
    try:
        with (
            translated(doing, InferenceFailed),
            torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
        ):
            try:
                with translated(doing, InferenceFailed):
                    return graph, pipeline.forward(tensor)
            except OutOfMemory as error:  # The allocator's refusal does no harm if the capture still ends well.
                refusal = str(error)
    except BackendError as error:
        raise CaptureFailed(str(error)) from error
    raise OutOfMemory(refusal)
