"""Turns pydantic's errors into messages for the person who wrote the file."""

from collections.abc import Iterable

from pydantic import ValidationError

from tripod.errors import UserError
from tripod.text import nearest


def explain(error: ValidationError, where: str, known: Iterable[str]) -> UserError:
    problems: dict[str, str] = {}
    for item in error.errors():
        key = str(item["loc"][0]) if item["loc"] else ""
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            problems[key] = f"unknown key {key!r}; did you mean {nearest(key, known)!r}?"
        elif not key:
            problems[key] = message
        else:
            problems.setdefault(key, f"{key} = {item['input']!r}: {message[0].lower()}{message[1:]}")
    return UserError(f"{where}: {'; '.join(problems.values())}")


def keyword(value: object) -> object:
    """One of a few fixed words, in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value
