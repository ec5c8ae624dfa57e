"""The shapes of bodies. Answers are built as these, mypy holds them to it, and pydantic makes the OpenAPI document.

They are typed dicts and not models, so that building one costs no more than a dict.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from tripod.errors import Code
from tripod.supervisor.devices.state import Phase
from tripod.supervisor.routes import State


@with_config(ConfigDict(extra="forbid"))
class _Exact(TypedDict):
    """The base of every body, which may have no fields but those it declares."""


class Problem(_Exact):
    """An error, as RFC 9457 gives it. `detail` has the cause and the remedy."""

    type: str
    title: str
    status: int
    code: Code
    detail: str


class Place(_Exact):
    """Where in its file a result is. After `combine=max`, where a prediction scored best."""

    region: NotRequired[Annotated[list[int], Field(description="X, Y, W and H, if the request gave regions or tiles")]]
    frame: NotRequired[Annotated[int, Field(description="The frame or page, from 0, if the request asked for frames")]]
    seconds: NotRequired[Annotated[float, Field(description="The frame's time, in a video or an animation")]]


class Prediction(Place):
    index: int
    label: str
    score: float


class _Part(Place):
    name: str | None


class _Answered(_Part):
    device: str
    fallback: bool


class Predictions(_Answered):
    predictions: Annotated[list[Prediction], Field(description="Empty if none reaches min_score: none of these")]


class AllScores(_Answered):
    """The answer to `top_k=0`."""

    scores: list[float]


class ImageError(_Exact):
    code: Code
    detail: str


class FailedImage(_Part):
    error: ImageError


class Embedding(_Answered):
    embedding: Annotated[list[float], Field(description="Of unit length")]


ImageResult = Predictions | AllScores | Embedding | FailedImage


class _OfModel(_Exact):
    model: str
    version: str
    warnings: NotRequired[list[str]]


class Classification(_OfModel):
    results: list[Predictions | AllScores | FailedImage]


class Embeddings(_OfModel):
    results: list[Embedding | FailedImage]


class Explanation(_OfModel, _Answered):
    prediction: Annotated[Prediction | None, Field(description="The class; null for a backbone, which has none")]
    heat: Annotated[list[list[float]], Field(description="Rows from 0 to 1, over the crop that the model saw")]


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
    state: Phase
    reason: str | None
    pid: int | None
    restarts: int
    models: list[str]
    images: Annotated[int, Field(description="Images classified since the server started")]
    memory: DeviceMemory
    sensors: dict[str, float]


class Devices(_Exact):
    devices: list[Device]


class FailedModel(_Exact):
    name: str
    version: str
    reason: str


class Health(Devices):
    status: Literal["ok", "degraded", "down"]
    starting: Annotated[bool, Field(description="Whether it is down only because it has not finished starting")]
    failed_models: list[FailedModel]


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


class EmbeddingSource(_Exact):
    tensor: str
    size: int


class ModelDetails(_Exact, total=False):
    """What an import found out about a model. It is absent if the model is broken or not yet imported."""

    input: ModelInput
    classes: int
    labelled: Annotated[bool, Field(description="Whether its classes have names")]
    takes_words: Annotated[bool, Field(description="Whether any words may be its classes")]
    min_score: Annotated[float | None, Field(description="The threshold of the labels that have none of their own")]
    min_score_by_label: dict[str, float]
    embedding: EmbeddingSource | None
    recipe: dict[str, RecipeValue]
    repairs: list[str]
    notes: list[str]


class VersionState(_Exact):
    state: State
    reason: str | None


class Model(ModelDetails, VersionState):
    name: str
    version: str
    default_version: str
    versions: list[str]
    version_states: dict[str, VersionState]
    ready: Annotated[bool, Field(description="Whether it is in memory on a working device")]
    placements: list[Placement]
    refusals: list[Refusal]


class Skipped(_Exact):
    name: str
    reason: str


class Models(_Exact):
    models: list[Model]
    skipped: NotRequired[list[Skipped]]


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
    data: list[float] | list[bool] | list[str]


class OipResponse(_Exact):
    id: NotRequired[str]
    model_name: str
    model_version: str
    parameters: dict[str, str | bool]
    outputs: list[OipOutput]


class OipIndexEntry(_Exact):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class OipDuration(_Exact):
    count: int
    ns: int


class OipBatchStatistics(_Exact):
    batch_size: int
    compute_input: OipDuration
    compute_infer: OipDuration
    compute_output: OipDuration


class OipModelStatistics(_Exact):
    name: str
    version: str
    last_inference: Annotated[int, Field(description="In milliseconds since 1970")]
    inference_count: int
    execution_count: int
    inference_stats: dict[str, OipDuration]
    batch_stats: list[OipBatchStatistics]


class OipStatistics(_Exact):
    model_stats: list[OipModelStatistics]


class OipControl(_Exact):
    name: str
    load: NotRequired[bool]
    unload: NotRequired[bool]


class TorchServeModel(_Exact):
    modelName: str
    modelUrl: str


class TorchServeModels(_Exact):
    nextPageToken: NotRequired[str]
    models: list[TorchServeModel]


class TorchServeError(_Exact):
    code: int
    type: str
    message: str
