"""The parameters of Tripod's own routes for images, from the URL and from the body."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from starlette.requests import Request

from tripod.api.uploads import QUERY_ONLY
from tripod.errors import RequestError
from tripod.inference.output_options import (
    SAMPLING_OPTIONS,
    OutputOptions,
    classes_from,
    regions_from,
    sampling_from,
    score_from,
)

CLASSIFY = ("model", "version", "top_k", "device", "classes", "min_score", "region", *SAMPLING_OPTIONS)
EMBED = ("model", "version", "device", "region", *SAMPLING_OPTIONS)
EXPLAIN = ("model", "version", "device", "class", "classes", "region")
PREVIEW = ("model", "version", "region", "whole")

_REPEATED = ("classes", "region")
_MOST_WARNINGS = 16
_USUAL = OutputOptions()


@dataclass(frozen=True, slots=True)
class Parameters:
    """The parameters that a request gave.

    `given` holds those that are `known` to the route, and `warnings` has a message for each of the others.
    """

    known: Collection[str]
    given: Mapping[str, Any]
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, request: Request, known: Collection[str]) -> Self:
        if not request.scope["query_string"]:
            return cls(known, {})
        query = request.query_params
        for key in query:  # Misspelling one of these could give another model's answer, so a warning is too little.
            if key not in CLASSIFY and (close := difflib.get_close_matches(key[:40].lower(), QUERY_ONLY, 1, 0.8)):
                raise RequestError("bad_request", f"there is no parameter {key[:40]!r}; did you mean {close[0]}?")
        return cls(known, {}).with_body({key: query.getlist(key) if key in _REPEATED else query[key] for key in query})

    def with_body(self, values: Mapping[str, Any]) -> Self:
        """Return a copy that includes the body's `values`. A parameter that the URL gave keeps its value."""
        if not values:
            return self
        unknown = [key for key in values if key not in self.known][:_MOST_WARNINGS]
        given = {key: value for key, value in values.items() if key in self.known and value is not None}
        return type(self)(self.known, {**given, **self.given}, (*self.warnings, *map(self._warning, unknown)))

    def _warning(self, key: str) -> str:
        if key in CLASSIFY:
            return f"{key} has no effect on this route"
        close = difflib.get_close_matches(key[:40].lower(), self.known, 1, 0.7)
        remedy = f"did you mean {close[0]}?" if close else f"those known are {', '.join(self.known)}"
        return f"there is no parameter {key[:40]!r}, so it was ignored; {remedy}"

    def text(self, key: str) -> str | None:
        return str(self.given[key]) if key in self.given else None

    def output_options(self, most_regions: int, *, embed: bool = False) -> OutputOptions:
        if not (self.given or embed):
            return _USUAL
        top_k = self.given.get("top_k", "5")
        if not (top_k.isascii() and top_k.isdecimal() and len(top_k) < 1000):
            raise RequestError("bad_request", f"top_k is {top_k[:40]!r}; give a whole number, or 0 for every score")
        return OutputOptions(
            top_k=int(top_k),
            classes=classes_from(self.given.get("classes")),
            min_score=score_from(self.given.get("min_score")),
            regions=regions_from(self.given.get("region"), most_regions),
            sampling=sampling_from(*map(self.given.get, SAMPLING_OPTIONS)),
            embed=embed,
        )
