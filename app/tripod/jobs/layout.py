"""The formats of a job's results, and the columns that each has."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from tripod.inference.output_options import OutputOptions
from tripod.jobs.cells import inert, valid_unicode
from tripod.jobs.origin import ORIGIN_FIELDS

Row = dict[str, Any]
"""One row of a table, by column. An empty cell is left out."""

PART_FIELDS = ("region", "frame", "seconds")
"""The fields that tell apart the results of one file, in the order of their columns."""


class Format(StrEnum):
    """How the results are written."""

    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    NPZ = "npz"

    @classmethod
    def of(cls, path: Path | None) -> Self | None:
        """Return the format that a file's name ends in, if it ends in one."""
        return next((each for each in cls if path and path.suffix.lower() == f".{each}"), None)


def part_fields(options: OutputOptions) -> tuple[str, ...]:
    """Return those of `PART_FIELDS` that the results for these options may have."""
    sampling = options.sampling
    if sampling.combine and (sampling.combine != "max" or options.embed or not options.top_k):
        return ()
    return ("region",) * bool(options.regions or sampling.tiles) + ("frame", "seconds") * sampling.has_frames


@dataclass(frozen=True, slots=True)
class Layout:
    """A format, the `PART_FIELDS` that get columns, and whether the results are embeddings or predictions."""

    format: Format
    parts: tuple[str, ...] = ()
    embed: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether a file of this format is unreadable until it is finished, so that its rows go to a journal first."""
        return self.format in (Format.PARQUET, Format.NPZ)

    @property
    def is_resumable(self) -> bool:
        return self.format not in (Format.TABLE, Format.JSON)

    def columns(self, *, has_origin: bool = True) -> tuple[str, ...]:
        if self.embed:
            return "name", "embedding", "device", *self.parts
        own = "name", "rank", "index", "label", "score", "device", "fallback", "error"
        return *own, *self.parts, *ORIGIN_FIELDS * has_origin

    def heading(self, *, has_origin: bool = True) -> str:
        """Return the first line of a CSV file or a journal. The other formats have none."""
        has_heading = self.is_packed or self.format == Format.CSV
        return (",".join(self.columns(has_origin=has_origin)) + "\n") * has_heading

    def written(self, name: str) -> str:
        """Return an image's name as this format writes it."""
        if self.format == Format.PARQUET:
            return valid_unicode(name)
        return inert(name) if self.format == Format.CSV else name


def rows_of(result: dict[str, Any]) -> Iterator[Row]:
    """Yield a result's rows: one for each prediction or score, or else one for its error or for "none of these".

    A prediction that has a region or frame of its own, as a combined one does, puts that in its row.
    """
    shared = {key: result[key] for key in ("device", "fallback", *PART_FIELDS) if key in result}
    shared = {"name": result["name"] or "-", **shared}
    if "error" in result:
        yield shared | {"error": result["error"]["detail"]}
    for rank, each in enumerate(result.get("predictions", ()), 1):
        yield shared | {"rank": rank} | each
    for index, score in enumerate(result.get("scores", ())):
        yield shared | {"index": index, "score": score}
    if result.get("predictions") == []:
        yield shared
