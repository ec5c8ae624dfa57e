"""Feeds a quantised uint8 input, whose bytes 0 and 255 stand for the two ends of a span of real numbers."""

from collections.abc import Sequence
from dataclasses import replace

from tripod_backends import ImageInput

Span = Sequence[float]
"""The lowest and the highest value."""

SPAN = "input_span"
"""The key under which an importer's hints give the span of a uint8 input."""

USUAL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
# Converters round a span, as from -1..1 to -1..0.992. Such a model is meant to be given pixels as they are.
_ROUNDING_STEPS = 1.5
_FEWEST_STEPS = 16


def span_of(scale: float, zero_point: int) -> Span:
    return round(-zero_point * scale, 6), round((255 - zero_point) * scale, 6)


def usual_range(lowest: float, highest: float) -> tuple[int, int] | None:
    """Returns the common pixel range, such as (-1, 1), whose ends match a quantised input's, or else None."""
    for black, white in USUAL_RANGES:
        if max(abs(lowest - black), abs(highest - white)) <= 0.03 * (white - black):
            return black, white
    return None


def ends_of(image: ImageInput) -> Span:
    """Returns the lowest and the highest value that preprocessing makes of any pixel."""
    ends = [bias + scale * pixel for scale, bias in zip(image.scale, image.bias, strict=True) for pixel in (0, 255)]
    return min(ends), max(ends)


def share_held(span: Span, ends: Span) -> float:
    """Returns the share of the values between `ends` that an input of this span can hold.

    Returns 0 if those values would fall on too few of the input's 256 steps.
    """
    shared = min(span[1], ends[1]) - max(span[0], ends[0])
    return shared / (ends[1] - ends[0]) if shared * 255 >= _FEWEST_STEPS * (span[1] - span[0]) else 0


def are_bytes(span: Span | None, ends: Span) -> bool:
    """Returns whether a recipe with these ends gives the input's own bytes, as `range = [0, 255]` does."""
    return ends[0] >= -0.5 and 2 <= ends[1] <= 255.5 and not (span and share_held(span, ends) > 0.7)


def quantised(image: ImageInput, span: Span) -> ImageInput:
    """Changes the scale and the bias of an input from giving real numbers to giving the bytes that stand for them."""
    if are_bytes(span, ends_of(image)):
        return image
    step = (span[1] - span[0]) / 255
    scales, biases = tuple(each / step for each in image.scale), tuple((each - span[0]) / step for each in image.bias)
    shifts = [abs(b + (s - 1) * pixel) for s, b in zip(scales, biases, strict=True) for pixel in (0, 255)]
    if max(shifts) <= _ROUNDING_STEPS:
        return replace(image, scale=(1.0,) * len(scales), bias=(0.0,) * len(biases))
    return replace(image, scale=scales, bias=biases)
