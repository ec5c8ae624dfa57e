"""The writers for the output formats of `tripod classify`. Each writes a result as soon as it has it."""

import csv
import json
import sys
from typing import Any, TextIO

from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.jobs.origin import ORIGIN_FIELDS
from tripod.text import printable

Heading = dict[str, Any]
"""The model's name and version, as an answer gives them, and its fingerprint if the results can be resumed."""


class Table:
    """Writes results as text for people to read, and is the base class of the other writers.

    With `has_origin`, the CSV and JSON lines writers name the model in each row.
    """

    def __init__(
        self, file: TextIO, *, has_regions: bool = False, is_new: bool = True, has_origin: bool = False
    ) -> None:
        self._file, self._has_regions = file, has_regions
        self._origin_fields = ORIGIN_FIELDS if has_origin else ()
        if is_new:
            self._begin()

    def _begin(self) -> None:
        """Write what comes before the first result. A table has no heading."""

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        name = " ".join(filter(None, [printable(result["name"] or "-"), _region(result)]))
        if "error" in result:
            print(f"{name}: {printable(result['error']['detail'])}", file=sys.stderr)
            return
        print(f"{name}  ({result['device']}{', fallback' * result['fallback']})", file=self._file)
        for each in result.get("predictions", ()):
            print(f"  {each['score']:8.4f}  {each['index']:5}  {printable(each['label'])}", file=self._file)
        if "scores" in result:
            print(" ", *(f"{score:.6g}" for score in result["scores"]), file=self._file)
        elif not result["predictions"]:
            print(f"  {NONE_OF_THESE}", file=self._file)

    def finish(self) -> None:
        """Write what comes after the last result. A table needs nothing there."""


class JsonLines(Table):
    """Writes each result as one line of JSON."""

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        print(json.dumps(result | {key: model[key] for key in self._origin_fields if key in model}), file=self._file)


class Json(Table):
    """Writes the JSON body that the server would send: the results, or the first problem if no image succeeded."""

    def _begin(self) -> None:
        self._failed: list[dict[str, Any]] | None = []

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        if self._failed is None:
            self._file.write(",\n" + json.dumps(result))
        elif "error" in result:
            self._failed.append(result)
        else:
            results = ",\n".join(map(json.dumps, [*self._failed, result]))
            self._file.write(f'{json.dumps(model)[:-1]}, "results": [\n{results}')
            self._failed = None

    def finish(self) -> None:
        from tripod.api.problems import problem

        if self._failed is None:
            print("\n]}", file=self._file)
        elif self._failed:
            print(json.dumps(problem(**self._failed[0]["error"])), file=self._file)
            for result in self._failed:
                super().write({}, result)


class Csv(Table):
    """Writes a CSV row for each prediction or error. An answer of "none of these" gets a row with no label or score."""

    def _begin(self) -> None:
        self._file.write(csv_heading(has_regions=self._has_regions, has_origin=bool(self._origin_fields)))

    def _row(self, *cells: object) -> None:
        csv.writer(self._file, lineterminator="\n").writerow(cells)

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        name, region = inert(result["name"] or "-"), [inert(_region(result))] * self._has_regions
        last = [*region, *(inert(model.get(key, "")) for key in self._origin_fields)]
        if "error" in result:
            self._row(name, *[""] * 6, inert(result["error"]["detail"]), *last)
            return
        where = inert(result["device"]), str(result["fallback"]).lower(), "", *last
        for rank, each in enumerate(result.get("predictions", ()), 1):
            self._row(name, rank, each["index"], inert(each["label"]), f"{each['score']:.6g}", *where)
        for index, score in enumerate(result.get("scores", ())):
            self._row(name, "", index, "", f"{score:.6g}", *where)
        if result.get("predictions") == []:
            self._row(name, *[""] * 4, *where)


def csv_heading(*, has_regions: bool, has_origin: bool) -> str:
    columns = ["name", "rank", "index", "label", "score", "device", "fallback", "error", *["region"] * has_regions]
    return ",".join([*columns, *ORIGIN_FIELDS * has_origin]) + "\n"


def _region(result: dict[str, Any]) -> str:
    return ",".join(map(str, result.get("region", ())))


def inert(text: str) -> str:
    """Escape a CSV cell so that a spreadsheet does not run it as a formula.

    Each part after a semicolon is escaped too, since spreadsheets in some countries split cells there.
    """
    pieces = printable(text).split(";")
    return ";".join(
        "'" + piece if piece.lstrip(' "').startswith(tuple("=+-@")) and text != "-" else piece for piece in pieces
    )


WRITERS = {"table": Table, "json": Json, "jsonl": JsonLines, "csv": Csv}
