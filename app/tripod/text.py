"""Text that comes from users: reading their files however they were saved, and showing their words safely."""

import difflib
import math
import os
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tripod.errors import UserError

# In order of trust. Nearly any bytes are Windows-1252, so that counts only where the result looks like writing.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]
_MOST_CHAOS = 0.45


def decode_text(data: bytes, what: str) -> str:
    """UTF-8, UTF-16 as Notepad and PowerShell write it, or Windows-1252 as Excel does; with any line ending."""
    from charset_normalizer import from_bytes

    is_wide = 4 * data.count(0) > len(data)  # As UTF-16 with no mark is, in Latin letters.
    sound = [
        each
        for each in from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        if (each.bom or each.encoding.startswith("utf_16_") == is_wide)
        and (each.encoding != "cp1252" or each.chaos < _MOST_CHAOS)
    ]
    text = str(min(sound, key=lambda each: each.chaos if is_wide else _ENCODINGS.index(each.encoding), default="\0"))
    if "\0" in text:
        raise UserError(f"{what} has zero bytes, or is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def user_path(text: str) -> Path:
    """`Path.expanduser` would raise for a user with no home, and for a file whose name begins with a tilde."""
    return Path(os.path.expanduser(text))


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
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
    escaped = (ascii(c)[1:-1] if unicodedata.category(c)[0] == "C" or c in "\u2028\u2029" else c for c in text)
    # Python holds each byte of a file name that is not UTF-8 as a surrogate.
    return "".join(each.replace("\\udc", "\\x") for each in escaped)


def shown(value: object) -> str:
    """A setting's value as a person would write it."""
    if isinstance(value, tuple | list):
        return ", ".join(map(shown, value))
    if isinstance(value, int) and value >= 1 << 20 and value % (1 << 20) == 0:
        return f"{value >> 20}MiB"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
