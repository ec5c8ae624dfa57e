"""Reads and checks a model's settings file, such as `tripod.toml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError, field_validator

from tripod.text import read_toml, user_path
from tripod.validation import AnyCase, explain

Channels = Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=3)]
Level = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Level] | tuple[Level, Level, Level]
Preset = Literal["torchvision", "caffe", "inception"]


class ModelSettings(AnyCase):
    """One model's settings. A setting that is None is left to the model's own files, its graph, or a guess."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    labels: str | list[str] | None = None
    label_offset: Annotated[int, Field(ge=0)] | None = None
    architecture: str | None = None
    input: str | None = None
    output: str | None = None
    keep_outputs: Annotated[tuple[str, ...], Field(max_length=64)] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None
    recipe: Preset | None = None
    resize: Literal["crop", "squash", "pad"] | None = None
    pad_colour: Colour | None = None
    reduced_decode: bool | None = None
    crop_fraction: Annotated[float, Field(ge=0.1, le=2)] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    mean: Channels | None = None
    std: Channels | None = None
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    min_score: FiniteFloat | dict[str, FiniteFloat] | None = None
    prompt: Annotated[str, Field(max_length=200)] | None = None
    embedding: Annotated[str, Field(min_length=1)] | Literal[False] | None = None
    default_version: str | None = None

    @field_validator("default_version", mode="before")
    @classmethod
    def _folder_name(cls, value: Any) -> Any:
        if value is not None and not (str(value).isascii() and str(value).isdecimal()):
            raise ValueError("must be the number of a version's folder, such as 2")
        return None if value is None else str(value)

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int) else value

    @field_validator("mean", "std", "pad_colour", mode="before")
    @classmethod
    def _one_for_all(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    @field_validator("prompt")
    @classmethod
    def _has_place(cls, value: str | None) -> str | None:
        if value is not None and "{}" not in value:
            raise ValueError('must hold {} where the class goes, as "a photo of a {}" does')
        return value

    @field_validator("std")
    @classmethod
    def _divisor(cls, value: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if value and min(value) <= 0:
            raise ValueError("must be above 0")
        return value

    @field_validator("range")
    @classmethod
    def _rising(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] == value[1]:
            raise ValueError("must be [value of black, value of white], and they must differ")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str, folder: Path) -> Self:
        """Check the settings that were read from `where`. A label file's path is taken as relative to `folder`."""
        values = {key.replace("-", "_"): value for key, value in values.items()}
        if isinstance(labels := values.get("labels"), str) and labels != "imagenet":
            values["labels"] = str(folder / user_path(labels))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(error, where, cls.model_fields) from error

    def given(self) -> dict[str, Any]:
        """Return the settings that are set and that shape a version's answers, without those that a subclass adds."""
        keys = (key for key in ModelSettings.model_fields if key != "default_version")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}


def read_settings(path: Path | None) -> ModelSettings:
    return ModelSettings.parse(read_toml(path), str(path), path.parent) if path else ModelSettings()
