"""Escapes users' text for the cells of a table."""

import re

from tripod.text import printable

_SURROGATE = re.compile("[\ud800-\udfff]")


def inert(text: str) -> str:
    """Escape a CSV cell so that a spreadsheet does not run it as a formula.

    Each part after a semicolon is escaped too, since spreadsheets in some countries split cells there.
    """
    pieces = printable(text).split(";")
    return ";".join(
        "'" + piece if piece.lstrip(' "').startswith(tuple("=+-@")) and text != "-" else piece for piece in pieces
    )


def valid_unicode(text: str) -> str:
    """Escape only the bytes of a file name that are not UTF-8, which Parquet cannot hold."""
    return _SURROGATE.sub(lambda found: printable(found[0]), text)
