"""Answers tensors whose height or width is not the one that their model was loaded for.

A device's worker holds a model at one size, but `-1` in Triton's config.pbtxt lets each request choose its own. Such
requests run an image at a time in a process of the front's, on the CPU, and their answers name that device.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tripod.errors import RequestError
from tripod.inference.request import Answer, Request, Tensor
from tripod.models.triton import position_in
from tripod.models.variable_model import VariableModel
from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug, bulk_argument
from tripod.processes.parent import OnDemandChild, Target
from tripod.supervisor.routes import ServedModel
from tripod_backends import BackendError

if TYPE_CHECKING:
    from tripod.models.any_size import AnySizeRunner

_RUNNER: "Target[AnySizeRunner]" = Target("tripod.models.any_size:AnySizeRunner")
_DEVICE = "cpu"
_CALL_SECONDS = 300


class OtherSizes:
    """Runs tensors of an unusual size in a child process, which starts with the first one and ends when idle."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._turn = asyncio.Lock()
        self._child = OnDemandChild(_RUNNER)
        self._call: asyncio.Task[bytes | RequestError] | None = None

    async def run(self, request: Request, shape: tuple[int, ...]) -> Sequence[Answer]:
        """Run a request's tensors, each of which has `shape`. Raises `RequestError` if any is refused or fails."""
        model, prepared = request.model, request.model.prepared
        is_fallback, variable, answers = self._check(request, shape), _variable_model(model), []
        values = prepared.metadata.all_outputs - prepared.metadata.feature_count
        for image in request.images:
            assert isinstance(image, Tensor)
            asked_at = time.monotonic()
            await self._turn.acquire()
            started_at = time.monotonic()
            # The turn is given up only once the process is free again, even if this request is cancelled before that.
            self._call = asyncio.create_task(self._compute(variable, image, shape))
            self._call.add_done_callback(lambda _: self._turn.release())
            if isinstance(outcome := await asyncio.shield(self._call), RequestError):
                raise RequestError(outcome.code, f"{outcome.detail}; {_remedy(model)}")
            if len(outcome) != 4 * (prepared.metadata.all_outputs if variable.format == "onnx" else values):
                detail = f"at {list(shape)} the outputs of {model.name} have other sizes, which Tripod cannot send"
                raise RequestError("bad_request", f"{detail}; {_remedy(model)}")
            raw = outcome[4 * prepared.label_offset : 4 * values]
            answers.append(Answer(_DEVICE, is_fallback, raw, started_at - asked_at, time.monotonic() - started_at))
        return answers

    def _check(self, request: Request, shape: tuple[int, ...]) -> bool:
        """Refuse a request that may not use the CPU, or needs too much memory.

        Returns whether the CPU is only a fallback for this model.
        """
        model, prepared = request.model, request.model.prepared
        allowed = [each for each in model.placements if each.device.id in (request.pin or {each.device.id})]
        if not (cpu := [each for each in allowed if each.device.id == _DEVICE]):
            detail = f"a tensor of {list(shape)} can run only on the cpu, which this model or request does not allow"
            raise RequestError("bad_request", f"{detail}; allow it, or {_remedy(model)}")
        growth = math.prod(shape) / math.prod(prepared.model.input.shape(1))
        if (needed_bytes := int(growth * prepared.metadata.activation_bytes_per_image)) > self._memory_bytes:
            raise RequestError(
                "too_large",
                f"a tensor of {list(shape)} would take about {needed_bytes >> 20} MiB to run and the limit is "
                f"{self._memory_bytes >> 20} MiB; send a smaller one, or raise --decode-memory",
            )
        return cpu[0].fallback

    async def _compute(self, model: VariableModel, image: Tensor, shape: tuple[int, ...]) -> bytes | RequestError:
        try:
            tensor = bulk_argument(image.data)
            return await self._child.call(lambda runner: runner.run(model, tensor, shape), seconds=_CALL_SECONDS)
        except BackendError as error:
            return RequestError("bad_request", f"the model fails on a tensor of {list(shape)} ({error})")
        except (ChildLost, Bug, OSError) as error:
            return RequestError("inference_failed", f"running a tensor of {list(shape)} failed ({error})")

    async def stop(self) -> None:
        if self._call:
            self._call.cancel()
        await self._child.stop()


def _remedy(model: ServedModel) -> str:
    return f"send {list(model.prepared.model.input.shape(1)[1:])}, or set `size` in the model's settings"


def _variable_model(model: ServedModel) -> VariableModel:
    prepared, metadata = model.prepared, model.prepared.metadata
    if prepared.source.format == "onnx":
        assert prepared.model.onnx_path is not None
        return VariableModel(
            format="onnx", path=prepared.model.onnx_path, dtype=metadata.dtype, fixed_batch=metadata.fixed_batch
        )
    return VariableModel(
        format=prepared.source.format,
        path=prepared.source.path,
        dtype=metadata.dtype,
        fixed_batch=metadata.torch_fixed_batch,
        stamp=model.entry.stamp,
        output=metadata.output_name if position_in(metadata.output_name) else None,
        keep_outputs=tuple(prepared.recipe.values.get("keep_outputs") or ()),
    )
