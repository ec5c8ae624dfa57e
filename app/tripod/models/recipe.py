"""Settles preprocessing, activation and labels from settings, the model's own files and guesses, noting each origin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tripod.errors import UserError
from tripod.images.geometry import Framing
from tripod.models import input_span
from tripod.models.metadata import ModelMetadata
from tripod_backends import ImageInput

Layer = tuple[str, Mapping[str, Any]]
"""An origin (settings, hub file, graph or guess) and the values that it gives."""

PRESETS: dict[str, dict[str, Any]] = {
    "torchvision": {
        "resize": "crop",
        "crop_fraction": 0.875,
        "interpolation": "bilinear",
        "channel_order": "rgb",
        "range": (0, 1),
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
    "caffe": {
        "resize": "crop",
        "crop_fraction": 0.875,
        "interpolation": "bilinear",
        "channel_order": "bgr",
        "range": (0, 255),
        "mean": (103.939, 116.779, 123.68),
    },
    "inception": {
        "resize": "crop",
        "crop_fraction": 0.875,
        "interpolation": "bilinear",
        "channel_order": "rgb",
        "range": (-1, 1),
    },
}
PREPROCESSING = tuple(PRESETS["torchvision"])
_GUESSES = {**PRESETS["torchvision"], "interpolation": "bicubic", "label_offset": 0}


@dataclass(frozen=True, slots=True)
class Recipe:
    """How an image becomes a model's input, and where each value came from."""

    values: Mapping[str, Any]
    origins: Mapping[str, str]

    def guessed(self) -> list[str]:
        return [key for key in ("size", "layout", *PREPROCESSING) if self.origins[key] == "guess"]

    def described(self) -> dict[str, dict[str, Any]]:
        keys = ("input", "output", "layout", "size", *PREPROCESSING, "activation", "label_offset")
        return {key: {"value": self.values[key], "origin": self.origins[key]} for key in keys}

    def preprocessing(self) -> dict[str, Any]:
        """Returns the preprocessing, under the keys of a settings file."""
        keys = "layout", "size", *PREPROCESSING, "pad_colour", "reduced_decode"
        return {key: self.values[key] for key in keys if key in self.values}

    def gives(self, span: Sequence[float]) -> bool:
        """Returns whether black and white reach the model as the two values of `span`, with no normalisation."""
        values = self.values
        return tuple(values["range"]) == tuple(span) and set(values["mean"]) == {0} and set(values["std"]) == {1}

    def framing(self, metadata: ModelMetadata) -> Framing:
        return Framing(
            height=metadata.height,
            width=metadata.width,
            channels=metadata.channels,
            resize=self.values["resize"],
            crop_fraction=self.values["crop_fraction"],
            interpolation=self.values["interpolation"],
            round_offset=self.values.get("round_offset", True),
            pad_colour=tuple(self.values.get("pad_colour", (255,))),
            pad_last=self.values.get("pad_last", False),
            reduced_decode=self.values.get("reduced_decode", True),
        )

    def image_input(self, metadata: ModelMetadata) -> ImageInput:
        image, span = self.unquantised_input(metadata), self.values.get(input_span.SPAN)
        return input_span.quantised(image, span) if span else image

    def notes(self, metadata: ModelMetadata) -> list[str]:
        """Returns a warning if the recipe disagrees with the span that a uint8 input was calibrated for."""
        if not (span := self.values.get(input_span.SPAN)) or self.origins["range"] == "guess":
            return []
        ends = input_span.ends_of(self.unquantised_input(metadata))
        if input_span.are_bytes(span, ends):
            if input_span.usual_range(*span):
                return []
            return [
                f"its uint8 input stands for values from {span[0]:.3g} to {span[1]:.3g}, but is given plain pixels; "
                "if it was trained on normalised pixels, set range, mean and std as in training"
            ]
        if min(input_span.share_held(span, ends), input_span.share_held(ends, span)) > 0.7:
            return []
        return [f"{_mismatch(span, ends)}; check that they are those of its training"]

    def unquantised_input(self, metadata: ModelMetadata) -> ImageInput:
        """Returns the input as range, mean and std give it, before the scale and zero point of a uint8 input."""
        black, white = self.values["range"]
        means, deviations = (
            list(self.values[key]) * (metadata.channels // len(self.values[key])) for key in ("mean", "std")
        )
        return ImageInput(
            name=metadata.input_name,
            height=metadata.height,
            width=metadata.width,
            channels=metadata.channels,
            layout=metadata.layout,
            dtype=metadata.dtype,
            bgr=self.values["channel_order"] == "bgr",
            scale=tuple((white - black) / 255 / deviation for deviation in deviations),
            bias=tuple((black - mean) / deviation for mean, deviation in zip(means, deviations, strict=True)),
        )


def settle(metadata: ModelMetadata, settings: Sequence[Mapping[str, Any]]) -> Recipe:
    """Returns a model's recipe, from guesses, the model's own files and `settings`, which come weakest first."""
    activation = metadata.final_activation or ("sigmoid" if metadata.outputs == 1 else "softmax")
    layers: list[Layer] = [
        ("guess", {**_GUESSES, "activation": activation}),
        *metadata.hints,
        ("graph", {"activation": activation} if metadata.final_activation else {}),
    ]
    for given in settings:
        layers += [("settings", PRESETS.get(given.get("recipe", ""), {})), ("settings", given)]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        implied: dict[str, Any] = {"mean": (0,), "std": (1,)} if "range" in layer else {}
        if layer.get("resize", values.get("resize")) != values.get("resize"):
            implied["crop_fraction"] = _GUESSES["crop_fraction"] if layer["resize"] == "crop" else 1.0
        for key, value in {**implied, **layer}.items():
            values[key], origins[key] = value, origin
    values |= {"input": metadata.input_name, "output": metadata.output_name, "layout": metadata.layout}
    values["size"] = (metadata.height, metadata.width)
    origins |= metadata.origins
    explicit = {key for given in settings for key in given}
    for key in ("mean", "std"):
        if len(values[key]) not in (1, metadata.channels):
            if key in explicit:
                raise UserError(f"{key} has {len(values[key])} values but the model takes {metadata.channels} channels")
            values[key] = (round(sum(values[key]) / len(values[key]), 4),)
    recipe = Recipe(values, origins)
    _check(recipe, metadata)
    return recipe


def _check(recipe: Recipe, metadata: ModelMetadata) -> None:
    activation = recipe.values["activation"]
    if metadata.final_activation and activation not in (metadata.final_activation, "none"):
        raise UserError(
            f"activation is {activation} but the graph ends in {metadata.final_activation}; remove the setting"
        )
    if activation == "softmax" and metadata.outputs == 1 and not metadata.final_activation:
        raise UserError('softmax over one output is always 1; set activation to "sigmoid" or "none"')
    if recipe.values["label_offset"] >= metadata.outputs:
        raise UserError(f"label_offset drops all {metadata.outputs} of the model's outputs; lower it")
    span, ends = recipe.values.get(input_span.SPAN), input_span.ends_of(recipe.unquantised_input(metadata))
    if metadata.dtype != "uint8" or input_span.are_bytes(span, ends):
        return
    if not span:
        raise UserError(
            f"range, mean and std give values from {ends[0]:.3g} to {ends[1]:.3g}, but the model takes uint8; "
            "set range = [0, 255] and remove the other two"
        )
    if input_span.share_held(span, ends) < 0.25:
        raise UserError(f"{_mismatch(span, ends)}; set them to those of its training")


def _mismatch(span: input_span.Span, ends: input_span.Span) -> str:
    return (
        f"range, mean and std give values from {ends[0]:.3g} to {ends[1]:.3g}, "
        f"but the model's uint8 input stands for values from {span[0]:.3g} to {span[1]:.3g}"
    )
