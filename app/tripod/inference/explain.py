"""Finds which parts of an image a model relies on, by hiding some parts and showing others alone."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tripod.errors import RequestError
from tripod.images.geometry import Framing
from tripod.inference.admission import Ticket
from tripod.inference.front import Front
from tripod.inference.heads import Head, indices_of
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Answer, ImageFile, Pixels, Request
from tripod.supervisor.routes import Pin, ServedModel
from tripod.worker.scores import activated

_CELLS = 8
# In cells. A mask must be large to matter, since a classifier knows a thing by any of its parts.
_MASK = 3
_CORNERS = range(-1, _CELLS - _MASK + 2)
_RUNS = 1 + len(_CORNERS) ** 2
_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """A heat map for one image, with the pixels that it lies over.

    `prediction` is the index, label and score of the explained class, or None if the map is for a backbone's embedding.
    """

    pixels: memoryview
    heat: list[list[float]]
    prediction: tuple[int, str, float] | None
    answers: Sequence[Answer]


async def explain(
    front: Front,
    model: ServedModel,
    file: ImageFile,
    options: OutputOptions,
    name: str | None,
    pin: Pin,
    ticket: Ticket,
) -> Explanation:
    """Compute an image's heat map for the class called `name`, or else for its best class."""
    prepared, framing = model.prepared, model.prepared.framing
    has_classes = bool(prepared.words) or not (prepared.is_backbone and prepared.activation == "none")
    if prepared.words and name and not options.classes and name not in prepared.labels:
        options = OutputOptions(classes=(name, name), regions=options.regions)  # Repeated, so that it is not split.
    head = await front.head(model, options, ticket, raw=True) if has_classes else Head((), "embedding")
    among = indices_of(model, [name], head.labels) if name and has_classes else None
    if among is None and options.classes and has_classes and not prepared.words:
        among = indices_of(model, options.classes)
    ticket.admit(_RUNS * framing.size_bytes)
    async with front.deadline():
        pixels = await front.decoders.part(file.data, framing, options.parts[0])
        images = [Pixels(pixels), *await asyncio.to_thread(_masked, pixels, framing)]
        request = Request(model=model, images=images, output=head.output, finish=head.finish, pin=pin)
        results = await front.classify(request)
    if error := next((each for each in results if isinstance(each, RequestError)), None):
        raise error
    answers = [each for each in results if isinstance(each, Answer)]
    rows = np.stack([np.frombuffer(each.outcome, "<f4") for each in answers if isinstance(each.outcome, bytes)])
    if not has_classes:
        return Explanation(pixels=pixels, heat=_heat(rows @ rows[0]), prediction=None, answers=answers)
    rows = rows[:, : len(head.labels)]
    index = max(among or range(len(head.labels)), key=lambda each: rows[0, each])
    evidence = _evidence(rows.astype(np.float64), index, prepared.activation, prepared.metadata.final_activation)
    score = float(activated(rows[:1], prepared.activation)[0, index])
    if prepared.label_offset:  # The background class has a share of a softmax, and raw outcomes leave it out.
        (whole,) = await front.classify(Request(model=model, images=images[:1], output="scores", pin=pin))
        score = whole.outcome[index] if isinstance(whole, Answer) and isinstance(whole.outcome, list) else score
    prediction = index, head.labels[index], score
    return Explanation(pixels=pixels, heat=_heat(evidence), prediction=prediction, answers=answers)


def _windows() -> list[tuple[slice, slice, bool]]:
    """Return each mask's rows and columns in cells, and whether that part is shown alone or hidden.

    Hiding finds what a class cannot do without. Showing finds a large thing, of which no one part is needed. The masks
    at the edges hang over, so that a corner is tried by itself too.
    """
    spans = {start: slice(max(start, 0), min(start + _MASK, _CELLS)) for start in _CORNERS}
    return [(spans[top], spans[left], (top + left) % 2 == 1) for top, left in itertools.product(spans, spans)]


def _masked(pixels: memoryview, framing: Framing) -> list[Pixels]:
    """Return a masked copy of the image for each window. Masks have its mean colour, which adds the fewest edges."""
    image = np.frombuffer(pixels, np.uint8).reshape(framing.height, framing.width, framing.channels)
    blank, found = np.full_like(image, image.mean(axis=(0, 1)).round()), []
    for rows, columns, is_shown in _windows():
        top, bottom = (cell * framing.height // _CELLS for cell in (rows.start, rows.stop))
        left, right = (cell * framing.width // _CELLS for cell in (columns.start, columns.stop))
        masked, inside = (blank.copy(), image) if is_shown else (image.copy(), blank)
        masked[top:bottom, left:right] = inside[top:bottom, left:right]
        found.append(Pixels(masked.tobytes()))
    return found


def _evidence(rows: np.ndarray, index: int, activation: str, applied: str | None) -> np.ndarray:
    """Return the class's logit in each run. Its probability would hardly move where the model is sure."""
    if applied:
        rows = np.log(np.maximum(rows, _LEAST_PROBABILITY))
    # A softmax leaves the level of its logits open.
    return np.asarray(rows[:, index] - (rows.mean(axis=1) if "softmax" in (activation, applied) else 0))


def _heat(evidence: np.ndarray) -> list[list[float]]:
    """Score each cell by the evidence that is lost when it is hidden and gained when it is shown. The largest is 1."""
    totals, counts = np.zeros((2, 2, _CELLS, _CELLS))
    for (down, across, is_shown), left in zip(_windows(), evidence[1:], strict=True):
        totals[int(is_shown), down, across] += left
        counts[int(is_shown), down, across] += 1
    hidden, shown = totals / counts
    heat = np.maximum(evidence[0] - hidden + shown - np.median(shown), 0)
    rows: list[list[float]] = (heat / (heat.max() or 1)).round(3).tolist()
    return rows
