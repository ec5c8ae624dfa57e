"""Turns pydantic's errors into messages for the person who wrote the file."""

from collections.abc import Iterable
from typing import Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError, ValidationInfo, field_validator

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


class AnyCase(BaseModel):
    """Takes a setting that is one of a few fixed words in any letter case."""

    @field_validator("*", mode="before")
    @classmethod
    def _lower(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[info.field_name or ""].annotation
        words = [word for each in (kind, *get_args(kind)) if get_origin(each) is Literal for word in get_args(each)]
        return value.strip().lower() if isinstance(value, str) and value.strip().lower() in words else value
