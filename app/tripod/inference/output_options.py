"""The options that say what to return for each image, checked the same way for HTTP, commands and Python."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import cast, get_args

from tripod.errors import RequestError
from tripod.images.regions import Region
from tripod.images.sampling import WHOLE, Combine, Sampling
from tripod.images.tiles import AUTO, MOST_TILES, Tiles
from tripod.models.words import MOST_CHARACTERS, MOST_CLASSES

SAMPLING_OPTIONS = ("tiles", "frames", "every", "combine")
"""The names of the options that `sampling_from` takes, in its order."""

_GRID = re.compile(r"([0-9]{1,9}) *[x\u00d7] *([0-9]{1,9})")
_LEAST_EVERY_SECONDS = 0.001


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputOptions:
    """What to return for each image. A `top_k` of 0 asks for every score, and `classes` are not yet split at commas."""

    top_k: int = 5
    classes: tuple[str, ...] = ()
    min_score: float | None = None
    regions: tuple[Region, ...] = ()
    sampling: Sampling = WHOLE
    embed: bool = False

    def __post_init__(self) -> None:
        if self.regions and self.sampling.tiles:
            raise RequestError("bad_request", "tiles are regions that Tripod lays out; give either tiles or region")

    @property
    def parts(self) -> Sequence[Region | None]:
        """The regions that each frame gets a result for. A single None stands for the whole frame, or its tiles."""
        return self.regions or (None,)


def classes_from(given: object) -> tuple[str, ...]:
    values = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if given is None:
        return ()
    if not values or not all(isinstance(each, str | Integral) and str(each).strip(", ") for each in values):
        raise RequestError("bad_request", "a class is empty or is not text; give words, or leave classes out")
    return tuple(map(str, values))


def listed_classes(classes: Sequence[str]) -> list[str]:
    """Return the class names without repeats, checking their limits. A single value is split at its commas."""
    names = [*dict.fromkeys(filter(None, map(str.strip, classes[0].split(",") if len(classes) == 1 else classes)))]
    if len(names) > MOST_CLASSES:
        raise RequestError("too_large", f"there are {len(names)} classes, and the limit is {MOST_CLASSES}; give fewer")
    for name in names:
        if len(name) > MOST_CHARACTERS or name != name.encode(errors="replace").decode():
            raise RequestError("bad_request", f"{name[:40]!a} is no class; give up to {MOST_CHARACTERS} characters")
    return names


def score_from(given: object) -> float | None:
    if given is None:
        return None
    try:
        if math.isfinite(score := float(given)) and not isinstance(given, bool):  # type: ignore[arg-type]
            return score
    except (TypeError, ValueError, OverflowError):
        pass
    raise RequestError("bad_request", f"min_score is {str(given)[:40]!r}; give a number such as 0.5")


def regions_from(given: object, most: int) -> tuple[Region, ...]:
    """Parse one region or several, each given as text or as four numbers."""
    if given is None:
        return ()
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if values and not isinstance(values[0], Iterable):
        values = [values if len(values) > 1 else values[0]]
    if not values:
        raise RequestError("bad_request", "region is an empty list; give X,Y,W,H, or leave it out for the whole image")
    if len(values) > most:
        remedy = "split it, or raise --max-images"
        raise RequestError("too_large", f"there are {len(values)} regions, and a request may hold {most}; {remedy}")
    return tuple(map(Region.parse, values))


def sampling_from(
    tiles: object = None, frames: object = None, every: object = None, combine: object = None
) -> Sampling:
    """Check the options that choose the parts of each file, and how their results are combined."""
    if tiles is frames is every is combine is None:
        return WHOLE
    if frames is not None and _word(frames) != "all":
        raise _bad("frames", frames, "give frames=all, or take fewer with every=SECONDS")
    if frames is not None and every is not None:
        raise RequestError("bad_request", "frames=all and every ask for different frames; give only one of them")
    if combine is not None and _word(combine) not in get_args(Combine):
        raise _bad("combine", combine, "give max or mean")
    return Sampling(
        tiles=None if tiles is None else _tiles_from(tiles),
        all_frames=frames is not None,
        every_seconds=None if every is None else _seconds_from(every),
        combine=None if combine is None else cast(Combine, _word(combine)),
    )


def _tiles_from(given: object) -> Tiles:
    """Parse `auto`, or columns and rows as text or as a pair of numbers."""
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else _word(given)
    if text == "auto":
        return AUTO
    if not (grid := _GRID.fullmatch(text)) or not (count := int(grid[1]) * int(grid[2])):
        raise _bad("tiles", given, "give auto, or columns by rows such as 3x2")
    if count > MOST_TILES:
        raise RequestError("too_large", f"{text} is {count} tiles, and the limit is {MOST_TILES}; give fewer")
    return Tiles(int(grid[1]), int(grid[2]))


def _seconds_from(given: object) -> float:
    with suppress(ValueError):
        if _LEAST_EVERY_SECONDS <= (seconds := float(_word(given))) < math.inf:
            return seconds
    raise _bad(
        "every", given, f"give the seconds between frames, such as 1 or 0.5, and at least {_LEAST_EVERY_SECONDS}"
    )


def _word(given: object) -> str:
    return str(given).strip().lower()


def _bad(name: str, given: object, remedy: str) -> RequestError:
    return RequestError("bad_request", f"{name} is {str(given)[:40]!r}; {remedy}")


def check_parts(parts: int, most: int, what: str = "regions") -> None:
    if parts > most:
        raise RequestError(
            "too_large",
            f"images times {what} is {parts}, and a request may hold {most}; split it, or raise --max-images",
        )
