"""Text that comes from users: reading their files however they were saved, and showing their words safely."""

import codecs
import difflib
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tripod.errors import UserError


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 as Notepad and PowerShell write it, or Windows-1252 as Excel does; with any line ending."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and Windows paths in single ones"
        ) from error


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0)[0]


def printable(text: str) -> str:
    """Escapes what would start a new log line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c)[0] == "C" or c in "\u2028\u2029" else c for c in text)


def shown(value: object) -> str:
    """A setting's value as a person would write it."""
    if isinstance(value, tuple | list):
        return ", ".join(map(shown, value))
    if isinstance(value, int) and value >= 1 << 20 and value % (1 << 20) == 0:
        return f"{value >> 20}MiB"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
