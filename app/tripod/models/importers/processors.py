"""Finds the recipe by running a library's own preprocessing, since its config holds fields that it never applies."""

import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from tripod.images.decode import decode
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits
from tripod.models.importers.hints import Hints
from tripod.models.sources import Source
from tripod_backends.toolkit import brief

Preprocess = Callable[[Image.Image], np.ndarray]
"""From a picture to [channels, height, width] values."""

_SHAPES = ((640, 427), (375, 500))
_FILTERS = ("bicubic", "bilinear", "lanczos", "nearest", "box", "hamming")
# In levels of 255, on average. The first is rounding, and the second half a pixel's shift on these pictures.
_SAME, _CLOSE = 0.35, 2.5
_LIMITS = DecodeLimits()


class Unmatched(Exception):
    """No recipe matches the library's preprocessing. `nearest` is the closest recipe, if any comes close."""

    nearest: dict[str, Any] | None = None


def transformers_processor(source: Source) -> Preprocess | None:
    """Returns transformers' own preprocessing for a model.

    Returns None if the model describes none, or if transformers is not installed or does not know it.
    """
    if not source.processor_config():
        return None
    with suppress(Exception):
        import transformers

        transformers.logging.set_verbosity_error()
        own = transformers.AutoImageProcessor.from_pretrained(
            source.folder, trust_remote_code=False, local_files_only=True
        )
        return lambda picture: np.asarray(own(picture, return_tensors="pt")["pixel_values"][0].float())
    return None


def timm_transform(module: Any) -> Preprocess:
    from timm.data import create_transform, resolve_model_data_config

    transform = create_transform(**(config := resolve_model_data_config(module)))
    return lambda picture: np.asarray(transform(picture.convert("L" if config["input_size"][0] == 1 else "RGB")))


def derive(preprocess: Preprocess, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recipe that matches a library's preprocessing, or raises `Unmatched`.

    `stated` is the recipe in the model's config, and is kept as far as it is true.
    """
    try:
        pictures = [_picture(*shape) for shape in _SHAPES]
        outputs = [preprocess(picture) for picture in pictures]
        flats = [preprocess(Image.new("RGB", _SHAPES[0], colour)) for colour in ("black", "white", "red")]
    except Exception as error:
        raise Unmatched(f"gives no image of pixels ({brief(error, 150)})") from error
    if outputs[0].ndim != 3 or len(outputs[0]) not in (1, 3):
        raise Unmatched(f"gives {list(outputs[0].shape)}, which is no image of pixels")
    if outputs[0].shape != outputs[1].shape:
        raise Unmatched("gives images of a size that changes with the picture")
    channels, height, width = outputs[0].shape
    black, white, red = (each[:, height // 2, width // 2].astype(np.float64) for each in flats)
    if not (white > black).all():
        raise Unmatched("does not scale pixels in the usual way")
    is_bgr = bool(np.argmax((red - black) / (white - black)) == 2)
    levels = [(each.transpose(1, 2, 0) - black) / (white - black) * 255 for each in outputs]
    score = partial(
        _difference, [_png(each) for each in pictures], [each[..., :: -1 if is_bgr else 1] for each in levels]
    )
    geometry, gap = _geometry(
        score, stated, Framing(height=height, width=width, channels=channels), preprocess, black, white
    )
    order = "bgr" if is_bgr else "rgb"
    recipe = {**geometry, "size": (height, width), "channels": channels, "channel_order": order}
    recipe |= _scaling(black, white, stated)
    if gap > _CLOSE:
        unmatched = Unmatched(f"resizes, crops or pads as no recipe does: the nearest is {gap:.1f} levels of 255 away")
        unmatched.nearest = recipe
        raise unmatched
    return recipe


def _scaling(black: np.ndarray, white: np.ndarray, stated: Mapping[str, Any]) -> dict[str, Any]:
    plain = {"range": stated.get("range", (0, 1))}
    for values in (plain | {key: stated[key] for key in ("mean", "std") if key in stated}, plain):
        with suppress(ValueError):
            ends = [(end - np.array(values.get("mean", 0))) / np.array(values.get("std", 1)) for end in values["range"]]
            if np.allclose(ends[0], black, 1e-4, 1e-4) and np.allclose(ends[1], white, 1e-4, 1e-4):
                return values
    std = 1 / (white - black)
    return {"range": (0, 1), "mean": tuple((-black * std).round(7).tolist()), "std": tuple(std.round(7).tolist())}


def _geometry(
    score: Callable[[Framing], float],
    stated: Mapping[str, Any],
    size: Framing,
    preprocess: Preprocess,
    black: np.ndarray,
    white: np.ndarray,
) -> tuple[dict[str, Any], float]:
    """Returns the resize, crop and filter that match the library best, and how far they are from it.

    It tries the stated values, the crops that the library seems to make, and other filters.
    """
    scores: dict[tuple[tuple[str, Any], ...], float] = {}

    def tried(values: Mapping[str, Any]) -> float:
        if (key := tuple(values.items())) not in scores:
            scores[key] = score(Framing(height=size.height, width=size.width, channels=size.channels, **values))
        return scores[key]

    usual = {"resize": "squash", "crop_fraction": 1.0, "interpolation": "bicubic", "round_offset": True}
    best = {key: stated.get(key, value) for key, value in usual.items()}
    best |= {key: stated[key] for key in ("pad_colour", "pad_last") if key in stated}
    if tried(best) > _SAME:
        best = min([best, *(best | each for each in _crops(preprocess, size, black, white))], key=tried)
    if tried(best) > _SAME:
        best = min((best | {"interpolation": name} for name in _FILTERS), key=tried)
    return best, tried(best)


def _crops(preprocess: Preprocess, size: Framing, black: np.ndarray, white: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yields the crops that the library seems to make.

    Preprocessing a square that brightens from top to bottom shows how much of a picture's height is kept.
    """
    ramp = (preprocess(Image.linear_gradient("L").resize((512, 512)).convert("RGB"))[0] - black[0]) / (
        white[0] - black[0]
    )
    rows = np.arange(size.height // 4, size.height - size.height // 4)
    slope = np.polyfit(rows, ramp[rows, size.width // 2], 1)[0] * 255 / 256
    scaled = round(1 / slope) if slope > 1e-5 and math.isfinite(slope) else size.height
    sides = {max(-(-size.height // 2), min(10 * size.height, scaled + step)) for step in (-1, 0, 1)}
    for resize, side, rounds in itertools.product(("crop", "squash"), sorted(sides), (True, False)):
        border = {"pad_colour": (0,)} if side < size.height else {}
        yield {"resize": resize, "crop_fraction": size.height / side, "round_offset": rounds, **border}


def _difference(files: list[bytes], levels: list[np.ndarray], framing: Framing) -> float:
    found = [decode(data, framing, _LIMITS, _LIMITS.memory_bytes) for data in files]
    pairs = zip(found, levels, strict=True)
    return max(
        float(np.abs(np.frombuffer(own, np.uint8) - other.ravel()).mean())
        for own, other in pairs
        if isinstance(own, bytes)
    )


def _picture(width: int, height: int) -> Image.Image:
    """Returns a test picture with detail at every scale, so that a wrong crop or a wrong filter shows."""
    rng, pixels = np.random.default_rng(width), np.full((height, width, 3), 128.0)
    for grain in (128, 32, 8, 3):
        noise = rng.integers(98, 159, (height // grain + 1, width // grain + 1, 3), np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)) - 128.0
    return Image.fromarray(pixels.astype(np.uint8))


def _png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def proven(hints: Hints, preprocess: Preprocess, family: object) -> tuple[Hints, str | None]:
    """Returns the hints with the recipe that the library really applies, and None.

    If no recipe matches, returns the hints with the nearest recipe, and the reason.
    """
    stated, reason = {key: value for _, values in hints for key, value in values.items()}, None
    try:
        recipe = derive(preprocess, stated)
    except Unmatched as error:
        reason = f"the preprocessing of {family or 'its library'} {error}"
        if error.nearest is None:
            return hints, reason
        recipe = error.nearest
    return [("hub file", {key: value for key, value in stated.items() if key not in ("mean", "std")} | recipe)], reason
