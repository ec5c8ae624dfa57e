"""Works out how pixels were scaled from the span of values that a quantised input was calibrated for."""

from typing import Any

import numpy as np

from tripod.models.importers.hints import Hints, hinted, without_scaling
from tripod.models.input_span import SPAN, USUAL_RANGES, Span, usual_range
from tripod.models.recipe import PRESETS

# Calibration images need not reach black and white, so a guess may miss the span by this share of it.
_MOST_MISS = 0.25


def uint8_hints(hints: Hints, channels: int) -> tuple[Hints, list[str]]:
    """Adds the scaling that a uint8 input needs to a model's hints. Also gives notes on any hint that it overrules."""
    span = hinted(hints, SPAN)[0]
    if span and not usual_range(*span):
        return [("guess", _nearest(span, channels)), *hints], []
    scaling: dict[str, Any] = {"range": usual_range(*span), "mean": (0,), "std": (1,)} if span else {"range": (0, 255)}
    notes = [
        f"its metadata scales pixels to between {ends[0]:.3g} and {ends[1]:.3g}, but its uint8 input stands for "
        f"{list(scaling['range'])}, which was used; if that is wrong, set range, mean and std"
        for origin, values in hints
        if span and origin == "graph" and "range" in values
        if usual_range(*(ends := _ends(values))) not in (scaling["range"], (0, 255))
    ]
    return [("graph", scaling), *without_scaling(hints)], notes


def _nearest(span: Span, channels: int) -> dict[str, Any]:
    """Returns the common pixel scaling whose ends are close to the span's, or else one that fills the span."""
    known: list[dict[str, Any]] = [{"range": each} for each in USUAL_RANGES]
    for preset in [PRESETS["torchvision"], PRESETS["caffe"]] if channels == 3 else []:
        known.append({key: preset[key] for key in ("channel_order", "range", "mean", "std") if key in preset})
    misses = [np.abs(np.subtract(_ends(each), span)).sum() / (span[1] - span[0]) for each in known]
    return known[int(np.argmin(misses))] if min(misses) <= _MOST_MISS else {"range": tuple(span)}


def _ends(scaling: dict[str, Any]) -> Span:
    values = (np.array(scaling["range"])[:, None] - scaling.get("mean", (0,))) / scaling.get("std", (1,))
    return float(values.min()), float(values.max())
