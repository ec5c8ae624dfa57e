"""The options that say what to return for each image, checked the same way for HTTP, commands and Python."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from tripod.errors import RequestError
from tripod.images.regions import Region
from tripod.models.words import MOST_CHARACTERS, MOST_CLASSES


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputOptions:
    """What to return for each image. A `top_k` of 0 asks for every score, and `classes` are not yet split at commas."""

    top_k: int = 5
    classes: tuple[str, ...] = ()
    min_score: float | None = None
    regions: tuple[Region, ...] = ()
    embed: bool = False

    @property
    def parts(self) -> Sequence[Region | None]:
        """The regions that each image gets a result for. A single None stands for the whole image."""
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


def check_parts(parts: int, most: int) -> None:
    if parts > most:
        raise RequestError(
            "too_large",
            f"images times regions is {parts}, and a request may hold {most}; split it, or raise --max-images",
        )
