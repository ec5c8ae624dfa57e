"""Text that comes from users: reading their files however they were saved, and showing their words safely."""

import difflib
import logging
import os
import tomllib
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from tripod.errors import UserError

log = logging.getLogger(__name__)

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def decode_text(data: bytes, what: str, notes: list[str] | None = None) -> str:
    """Decodes UTF-8, UTF-16 as Notepad and PowerShell write it, or Windows-1252 as Excel does, with any line ending.

    Other code pages cannot be told from Windows-1252 in a short list, so text that is read as Windows-1252 gets a
    note. The note is added to `notes`, or logged if no list is given.
    """
    import chardet

    # chardet takes DOS's end-of-file mark, and UTF-16 of under ten bytes, for binary data, and an accented last
    # letter for UTF-8 that was cut short.
    sample = data.rstrip(b"\x1a") * (5 if len(data) < 10 else 1) + b"  "
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1, compat_names=False)
    refusal = f"{what} has zero bytes, or is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
    try:
        text = data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError as error:
        raise UserError(refusal) from error
    if "\0" in text:
        raise UserError(refusal)
    if found["encoding"] == "cp1252" and not text.isascii():
        note = (
            f"{what} is not UTF-8, so it was read as Windows-1252. If its letters come out wrong, save it as UTF-8: "
            'choose "CSV UTF-8" in Excel, or the encoding "UTF-8" in Notepad'
        )
        (_warn_once if notes is None else notes.append)(note)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


@lru_cache(maxsize=1024)
def _warn_once(note: str) -> None:
    """Logs a note only once, since a served folder's settings files are read at every scan."""
    log.warning("%s", note)


def user_path(text: str) -> Path:
    """Expands `~` in a path. Unlike `Path.expanduser`, it never raises for a name that begins with a tilde."""
    return Path(os.path.expanduser(text))


def read_text(path: Path, notes: list[str] | None = None) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), notes)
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
    """Escape the characters that would start a new log line or steer a terminal."""
    if text.isprintable():
        return text
    escaped = (ascii(c)[1:-1] if unicodedata.category(c)[0] == "C" or c in "\u2028\u2029" else c for c in text)
    # Python holds each byte of a file name that is not UTF-8 as a surrogate.
    return "".join(each.replace("\\udc", "\\x") for each in escaped)


def shown(value: object) -> str:
    """Returns a setting's value as a person would write it."""
    if isinstance(value, tuple | list):
        return ", ".join(map(shown, value))
    if isinstance(value, int) and value >= 1 << 20 and value % (1 << 20) == 0:
        return f"{value >> 20}MiB"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
