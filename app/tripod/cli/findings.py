"""The flag and the tables that `teach`, `eval` and `compare` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.output import print_table
from tripod.evaluation.report import percent, weakest

_MOST_ROWS = 20

ReportFlag = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Also write the findings, with pictures, as one HTML file."),
]


def print_first(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a blank line and the first rows of a table, unless the table is empty."""
    if rows:
        print()
        print_table(headings, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        print(f"and {len(rows) - _MOST_ROWS} more, which --json gives")


def print_classes(classes: Sequence[Mapping[str, Any]], counts: Sequence[str] = ("images",)) -> None:
    """Print each class's `counts`, precision and recall. Of many classes, only the weakest are printed."""
    rows = [
        [each["label"], *(each[key] for key in counts), percent(each["precision"]), percent(each["recall"])]
        for each in weakest(classes, _MOST_ROWS)
    ]
    print()
    print_table(["class", *counts, "precision", "recall"], rows)
    if more := len(classes) - len(rows):
        print(f"and {more} stronger classes, which --json gives")
