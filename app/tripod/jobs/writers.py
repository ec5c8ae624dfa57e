"""The writers for the output formats of `tripod classify` and `tripod embed`. Each writes a result once it has it."""

import base64
import csv
import json
import sys
from typing import Any, TextIO

import numpy as np

from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.jobs.cells import inert, valid_unicode
from tripod.jobs.layout import PART_FIELDS, Format, Layout, Row, rows_of
from tripod.jobs.origin import ORIGIN_FIELDS
from tripod.text import printable

Heading = dict[str, Any]
"""The model's name and version, as an answer gives them, and its fingerprint if the results can be resumed."""


class Table:
    """Writes results as text for people to read, and is the base class of the other writers.

    With `has_origin`, the writers whose files can be resumed name the model in each row.
    """

    def __init__(self, file: TextIO, layout: Layout, *, is_new: bool = True, has_origin: bool = False) -> None:
        self._file, self._layout, self._has_origin = file, layout, has_origin
        self._begin()
        if is_new:
            file.write(layout.heading(has_origin=has_origin))

    def _begin(self) -> None:
        """Set up what a subclass needs."""

    def _origin(self, model: Heading) -> Row:
        return {key: model[key] for key in ORIGIN_FIELDS if self._has_origin and key in model}

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        name = title_of(result)
        if "error" in result:
            print(f"{name}: {printable(result['error']['detail'])}", file=sys.stderr)
            return
        print(f"{name}  ({result['device']}{', fallback' * result['fallback']})", file=self._file)
        for each in result.get("predictions", ()):
            cells = f"{each['score']:8.4f}", f"{each['index']:5}", printable(each["label"]), *_place(each)
            print("", *cells, sep="  ", file=self._file)
        if "scores" in result:
            print(" ", *(f"{score:.6g}" for score in result["scores"]), file=self._file)
        elif not result["predictions"]:
            print(f"  {NONE_OF_THESE}", file=self._file)

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        """Write what comes after the last result. A table needs nothing there."""


class JsonLines(Table):
    """Writes each result as one line of JSON."""

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        self._file.write(json.dumps(result | self._origin(model)) + "\n")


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
        else:
            print('{"results": []}', file=self._file)


class Csv(Table):
    """Writes a CSV row for each prediction or error. An answer of "none of these" gets a row with no label or score."""

    def _begin(self) -> None:
        self._columns = self._layout.columns(has_origin=self._has_origin)
        self._rows = csv.writer(self._file, lineterminator="\n")

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        origin = self._origin(model)
        for row in rows_of(result):
            row |= origin
            self._rows.writerow([_cell(key, row[key]) if key in row else "" for key in self._columns])


class ParquetRows(Table):
    """Writes the rows of a Parquet file to its journal, as JSON lines."""

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        origin = self._origin(model)
        for row in rows_of(result):
            cells = {
                key: valid_unicode(each) if isinstance(each, str) else each for key, each in (row | origin).items()
            }
            self._file.write(json.dumps(cells) + "\n")


class Embeddings(Table):
    """Writes each embedding as a line of JSON, for a reader or for a journal. It has no row for an error."""

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        vector = encoded(result["embedding"]) if self._layout.is_packed else result["embedding"]
        row = {
            "name": self._layout.written(result["name"] or "-"),
            **{key: result[key] for key in (*PART_FIELDS, "device") if key in result},
            "embedding": vector,
        }
        self._file.write(json.dumps(row | self._origin(model)) + "\n")


def writer_for(layout: Layout) -> type[Table]:
    writers = {
        Format.TABLE: Table,
        Format.JSON: Json,
        Format.JSONL: JsonLines,
        Format.CSV: Csv,
        Format.PARQUET: ParquetRows,
    }
    return Embeddings if layout.embed else writers[layout.format]


def encoded(vector: Any) -> str:
    """Return a vector as a journal holds it: float32 in base64, which is exact, short and quick."""
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()


def decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4")


def _cell(column: str, value: Any) -> str:
    if column == "region":
        return inert(",".join(map(str, value)))
    if column == "score":
        return f"{value:.6g}"
    return inert(value) if isinstance(value, str) else str(value).lower()


def title_of(result: dict[str, Any]) -> str:
    """Return a result's name and its place in the file, for people to read."""
    return " ".join([printable(result["name"] or "-"), *_place(result)])


def _place(result: dict[str, Any]) -> list[str]:
    """Return the words that say where in its file a result or a prediction is."""
    words = [",".join(map(str, result["region"]))] if "region" in result else []
    words += [f"frame {result['frame']}"] if "frame" in result else []
    return words + ([f"at {result['seconds']:.3f} s"] if "seconds" in result else [])
