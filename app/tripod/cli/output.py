"""Tables and JSON on standard output. Cells are text: never markup, never terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tripod.text import printable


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
