"""Brings samples of any number type to eight bits. Pillow's own conversion clips at 255, which turns photos white."""

import numpy as np

Levels = tuple[float, float]
"""The values of black and of white."""

# Filters overshoot, and highlights may be brighter than white, so nearly all the values decide, with room to spare.
_MOST_PERCENT, _OVERSHOOT = 99, 2
_SAMPLED_PIXELS = 1 << 16


def eight_bits(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    if values.dtype == np.uint8 and levels == (0, 255):
        return values
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=white, neginf=black).clip(black, white)
    scaled -= black
    scaled *= 255 / (white - black)
    scaled += 0.5
    return scaled.astype(np.uint8)


def levels_of(values: np.ndarray, bits: int) -> Levels:
    """Black and white for samples of [pixels, channels], each of which was stored in `bits` bits.

    Unsigned samples of up to 16 bits use the whole range of those bits. For other types, the values decide.
    """
    sample = values[:: (len(values) // _SAMPLED_PIXELS) | 1]
    if values.dtype.kind == "f":
        return 0, _white_of_floats(sample.astype(np.float32))
    is_signed = values.dtype.kind == "i"
    highest = 2 ** (bits - is_signed) - 1
    # A signed picture is black at zero unless it really uses the negative half. The lowest value marks missing data.
    if is_signed and np.mean((sample < -highest // 8) & (sample >= -highest)) > 1 - _MOST_PERCENT / 100:
        return -highest - 1, highest
    if bits <= 16:
        return 0, highest
    # Programs often keep 8-bit or 16-bit pictures, or counts, in their default type of 32 or 64 bits.
    brightest = int(values.max())
    if brightest > highest >> 4:
        return 0, highest
    return 0, 255 if brightest <= 255 else max(brightest, 65535)


def _white_of_floats(sample: np.ndarray) -> float:
    if not (sample := sample[np.isfinite(sample)]).size:
        return 1
    bright = float(np.percentile(sample, _MOST_PERCENT))
    # A dark picture in whole numbers has not been divided by anything.
    if bright <= _OVERSHOOT and not (sample.max() > _OVERSHOOT and np.array_equal(sample, sample.round())):
        return 1
    return 255 if bright <= 255 * _OVERSHOOT else max(bright, 65535)
