"""The formats of `tripod classify`. Each writes a result as soon as it has it."""

import csv
import json
import sys
from typing import Any

from tripod.text import printable

Heading = dict[str, str]
"""The model's name and version, as an answer gives them."""


class Table:
    def write(self, model: Heading, result: dict[str, Any]) -> None:
        name = printable(result["name"] or "-")
        if "error" in result:
            print(f"{name}: {printable(result['error']['detail'])}", file=sys.stderr)
            return
        print(f"{name}  ({result['device']}{', fallback' * result['fallback']})")
        for each in result.get("predictions", ()):
            print(f"  {each['score']:8.4f}  {each['index']:5}  {printable(each['label'])}")
        if "scores" in result:
            print(" ", *(f"{score:.6g}" for score in result["scores"]))

    def finish(self) -> None:
        """Nothing is left open."""


class JsonLines(Table):
    def write(self, model: Heading, result: dict[str, Any]) -> None:
        print(json.dumps(result))


class Json(Table):
    """The body that the server would send: the results, or the first problem if no image succeeded."""

    def __init__(self) -> None:
        self._failed: list[dict[str, Any]] | None = []

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        if self._failed is None:
            print(",\n" + json.dumps(result), end="")
        elif "error" in result:
            self._failed.append(result)
        else:
            results = ",\n".join(map(json.dumps, [*self._failed, result]))
            print(f'{json.dumps(model)[:-1]}, "results": [\n{results}', end="")
            self._failed = None

    def finish(self) -> None:
        from tripod.api.problems import problem

        if self._failed is None:
            print("\n]}")
        elif self._failed:
            print(json.dumps(problem(**self._failed[0]["error"])))
            for result in self._failed:
                super().write({}, result)


class Csv(Table):
    def __init__(self) -> None:
        self._writer = csv.writer(sys.stdout, lineterminator="\n")
        self._writer.writerow(["name", "rank", "index", "label", "score", "device", "fallback", "error"])

    def write(self, model: Heading, result: dict[str, Any]) -> None:
        name = _inert(result["name"] or "-")
        if "error" in result:
            self._writer.writerow([name, *[""] * 6, _inert(result["error"]["detail"])])
            return
        where = _inert(result["device"]), str(result["fallback"]).lower(), ""
        for rank, each in enumerate(result.get("predictions", ()), 1):
            self._writer.writerow([name, rank, each["index"], _inert(each["label"]), f"{each['score']:.6g}", *where])
        for index, score in enumerate(result.get("scores", ())):
            self._writer.writerow([name, "", index, "", f"{score:.6g}", *where])


def _inert(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, and in some countries they split cells at semicolons."""
    pieces = printable(text).split(";")
    return ";".join(
        "'" + piece if piece.lstrip(' "').startswith(tuple("=+-@")) and text != "-" else piece for piece in pieces
    )


WRITERS = {"table": Table, "json": Json, "jsonl": JsonLines, "csv": Csv}
