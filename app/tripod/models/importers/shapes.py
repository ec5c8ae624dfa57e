"""Settles the input's layout and size from what the model declares, the settings and hints."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tripod.models.importers.hints import Hints, hinted
from tripod.models.metadata import ImportOptions, ModelMetadata
from tripod_backends import ImageInput, UnsupportedModel
from tripod_backends.toolkit.onnx_files import DeclaredInput, layouts_for

# Tried in order when nothing gives the size; a network with a flattened head accepts only its own.
_USUAL_SIDES = (224, 256, 299, 384, 227, 128, 96, 64, 32, 28)


@dataclass(frozen=True, slots=True)
class Candidate:
    image: ImageInput
    origins: dict[str, str]


def candidates(declared: DeclaredInput, options: ImportOptions, hints: Hints) -> Iterator[Candidate]:
    """Yields the inputs that a model might take, likeliest first. The caller keeps the first that runs."""
    shown = [dim or "?" for dim in declared.dims]
    layouts = layouts_for(declared.dims)
    if not layouts:
        raise UnsupportedModel(f"its input {declared.name} {shown} is not an image of 1 or 3 channels")
    if options.layout and options.layout not in layouts:
        raise UnsupportedModel(f"layout is {options.layout} but its input is {shown}; remove the setting")
    layout_origin = "settings" if options.layout else "graph"
    hinted_size, size_origin = (options.size, "settings") if options.size else hinted(hints, "size")
    for layout in [options.layout] if options.layout else layouts:
        channels, height, width = declared.dims[1:] if layout == "nchw" else (declared.dims[3], *declared.dims[1:3])
        if options.size and any(
            fixed not in (None, given) for fixed, given in zip((height, width), options.size, strict=True)
        ):
            raise UnsupportedModel(f"size is {list(options.size)} but its input is {shown}; remove the setting")
        for own_channels in [channels] if channels else dict.fromkeys([hinted(hints, "channels")[0] or 3, 3, 1]):
            sizes = [hinted_size] if hinted_size else [(side, side) for side in _USUAL_SIDES]
            for own_height, own_width in dict.fromkeys((height or size[0], width or size[1]) for size in sizes):
                image = ImageInput(
                    name=declared.name,
                    height=own_height,
                    width=own_width,
                    channels=own_channels,
                    layout=layout,
                    dtype=declared.dtype,
                    scale=(1.0,) if declared.dtype == "uint8" else (1 / 64,),
                    bias=(0.0,) if declared.dtype == "uint8" else (-2.0,),
                )
                yield Candidate(image, {"layout": layout_origin, "size": "graph" if height and width else size_origin})


def sample_input(metadata: ModelMetadata) -> ImageInput:
    """Returns an input for checks, in the range that the graph is known to want, or else around zero."""
    span = (0, 255) if metadata.dtype == "uint8" else hinted(metadata.hints, "range")[0] or (-2, 2)
    mean, std = (float(np.mean(hinted(metadata.hints, key)[0] or usual)) for key, usual in (("mean", 0), ("std", 1)))
    return ImageInput(
        name=metadata.input_name,
        height=metadata.height,
        width=metadata.width,
        channels=metadata.channels,
        layout=metadata.layout,
        dtype=metadata.dtype,
        scale=((span[1] - span[0]) / 255 / std,),
        bias=((span[0] - mean) / std,),
    )


def check_vector(output: np.ndarray, images: int) -> int:
    """Returns the number of scores for each image, and refuses an output that is no vector of scores."""
    shape = output.shape[1:] if output.ndim > 1 and output.shape[0] == images else output.shape
    if output.dtype.kind != "f" or sum(size > 1 for size in shape) > 1 or output.size % images or not output.size:
        raise UnsupportedModel(
            f"it gives {output.dtype} {list(output.shape)}, which is no vector of scores. "
            "Tripod serves classifiers and embedding models; set `output` if another one holds the scores"
        )
    return output.size // images


def looks_like_probabilities(scores: np.ndarray) -> bool:
    """Returns whether each row of `scores` is positive and sums to 1.

    This catches a softmax that is spelled out, or hidden inside a torch module.
    """
    return bool(scores.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=2e-3))
