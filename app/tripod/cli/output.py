"""Prints tables and JSON. A cell is always shown as plain text, never as markup or terminal codes."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tripod.text import printable

_MOST_IN_MATRIX = 20


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    rows = list(rows)
    table = Table(box=None, pad_edge=False, show_header=headings is not None)
    for heading in headings or [""] * len(rows[0]):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # In a pipe, lines stay whole for grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_confusion(cells: Sequence[Mapping[str, Any]]) -> None:
    """Print a confusion matrix, or a list of the commonest mistakes if there are too many classes for a terminal."""
    names = [*dict.fromkeys(cell[key] for key in ("actual", "predicted") for cell in cells)]
    if len(names) > _MOST_IN_MATRIX:
        wrong = sorted((cell for cell in cells if cell["actual"] != cell["predicted"]), key=lambda c: -c["images"])
        rows = [[cell["actual"], cell["predicted"], cell["images"]] for cell in wrong[:_MOST_IN_MATRIX]]
        print_table(("class", "taken for", "images"), rows)
        if more := len(wrong) - len(rows):
            print(f"and {more} rarer mistakes, which --json gives")
        return
    counts: Counter[tuple[str, str]] = Counter()
    for cell in cells:
        counts[cell["actual"], cell["predicted"]] += cell["images"]
    headings = ["class, and what it was taken for", *map(str, range(1, len(names) + 1))]
    rows = [[f"{n:2} {name[:40]}", *(counts[name, other] or "." for other in names)] for n, name in enumerate(names, 1)]
    rows = [row if set(row[1:]) != {"."} else row[:1] for row in rows]  # Only ever predicted: it names its column.
    print_table(headings, rows)
