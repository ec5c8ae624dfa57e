"""The shapes of bodies, for the OpenAPI document. Answers are built as plain dicts, and tests hold them to these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tripod.errors import Code


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(_Exact):
    """RFC 9457. `detail` gives the cause and the remedy."""

    type: str
    title: str
    status: int
    code: Code
    detail: str


class Prediction(_Exact):
    index: int
    label: str
    score: float


class _Answered(_Exact):
    name: str | None
    device: str
    fallback: bool


class Predictions(_Answered):
    predictions: list[Prediction]


class AllScores(_Answered):
    """The answer to `top_k=0`."""

    scores: list[float]


class ImageError(_Exact):
    code: Code
    detail: str


class FailedImage(_Exact):
    name: str | None
    error: ImageError


class Classification(_Exact):
    model: str
    results: list[Predictions | AllScores | FailedImage]


class DeviceMemory(_Exact):
    limit_bytes: int | None
    used_bytes: int
    total_bytes: int
    enforced: bool
    covers: str


class Device(_Exact):
    id: str
    backend: str
    name: str
    kind: str
    state: Literal["starting", "ready", "recovering", "failed", "unavailable", "unused"]
    reason: str | None
    pid: int | None
    restarts: int
    models: list[str]
    images: int = Field(description="Images classified since the server started")
    memory: DeviceMemory
    sensors: dict[str, float]


class Devices(_Exact):
    devices: list[Device]


class Health(Devices):
    status: Literal["ok", "degraded", "down"]


class Status(_Exact):
    status: str


class ModelInput(_Exact):
    name: str
    shape: list[int]
    layout: Literal["nchw", "nhwc"]
    dtype: str


class RecipeValue(_Exact):
    value: Any
    origin: str


class Placement(_Exact):
    device: str
    engine: str
    precision: str
    max_batch: int
    fallback: bool
    ready: bool
    notes: list[str]


class Refusal(_Exact):
    device: str
    reason: str


class Model(_Exact):
    name: str
    ready: bool
    input: ModelInput
    classes: int
    recipe: dict[str, RecipeValue]
    repairs: list[str]
    notes: list[str]
    placements: list[Placement]
    refusals: list[Refusal]


class Models(_Exact):
    models: list[Model]


class Unloaded(_Exact):
    name: str


class OipError(_Exact):
    error: str


class OipServer(_Exact):
    name: str
    version: str
    extensions: list[str]


class OipHealth(_Exact):
    live: bool
    ready: bool


class OipReady(_Exact):
    name: str
    ready: bool


class OipTensorInfo(_Exact):
    name: str
    datatype: str
    shape: list[int]


class OipModel(_Exact):
    name: str
    versions: list[str]
    platform: str
    inputs: list[OipTensorInfo]
    outputs: list[OipTensorInfo]


class OipConfig(_Exact):
    name: str
    platform: str
    max_batch_size: int
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class OipOutput(OipTensorInfo):
    data: list[float] | list[str]


class OipResponse(_Exact):
    id: str | None = None
    model_name: str
    model_version: str
    parameters: dict[str, str | bool]
    outputs: list[OipOutput]


class OipIndexEntry(_Exact):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class OipControl(_Exact):
    name: str
    load: bool | None = None
    unload: bool | None = None


class TorchServeError(_Exact):
    code: int
    type: str
    message: str
