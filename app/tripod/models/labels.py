"""Label files, in the forms that people have them."""

import ast
import csv
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from tripod.errors import UserError
from tripod.text import read_text
from tripod_backends.toolkit import brief

_SYNSET = re.compile(r"(n\d{8})(?:[\s,:;]+(.+))?")
_NUMBERED = re.compile(r"(\d+)(?:\s*:\s*|\s+)(\S.*)")
_NUMBER_LAST = re.compile(r"(\S.*?)(?:\s*[:=]\s*|\s+)(\d+)")
# Whole lines of comment, and Markdown's fences.
_BESIDE_JSON = re.compile(r"^[ \t]*(?:(?://|#|```|~~~).*|/\*[^*]*(?:\*[^/][^*]*)?\*/[ \t]*)$", re.MULTILINE)
_PART_OF_JSON = re.compile(r"""[\[{]\s*(["'])[^"\n]+?\1\s*[:,]""")
_YAML_NAMES = re.compile(r"^names:", re.MULTILINE)
_HEADINGS = frozenset(
    {"label", "labels", "name", "names", "class", "classes", "class_name", "category", "display_name"}
)


class OffsetMissing(UserError):
    """There is one label fewer than there are outputs."""


@cache
def imagenet() -> dict[str, str]:
    """WordNet id to name for ImageNet's 1000 classes, in the order that models use."""
    lines = (files(__package__) / "imagenet.txt").read_text(encoding="utf-8").splitlines()
    return {line[:9]: line[10:] for line in lines}


def load_labels(setting: str | Sequence[str], classes: int) -> list[str]:
    """`classes` only tells a heading from a label; the caller checks the count."""
    if not isinstance(setting, str):
        return list(setting)
    if setting == "imagenet":
        return ["background"] * (classes == 1001) + list(imagenet().values())
    path = Path(setting)
    try:
        return parse_labels(read_text(path), classes, path.suffix.lower())
    except ValueError as error:
        raise UserError(f"{path}: {error}; give one label on each line, or a JSON list") from error


def parse_labels(text: str, classes: int, suffix: str = "") -> list[str]:
    """Raises `ValueError`."""
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()
    bare = _BESIDE_JSON.sub("", text).strip()
    try:
        if bare.startswith("{") or re.match(r"\[\s*[\[\"'{]", bare) or (suffix == ".json" and bare.startswith("[")):
            return from_structure(_literal(bare))
        if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text):
            return from_structure(_yaml(text))
        if found := _PART_OF_JSON.search(text):
            raise ValueError(f"it seems to hold JSON among other text (at {found[0].strip()[:40]!r}); remove that text")
        lines = [line.strip() for line in text.split("\n") if line.strip(" \t,;") and not line.startswith("```")]
        labels = _from_table(lines, classes, required=suffix in (".csv", ".tsv")) or _from_lines(lines)
    except (csv.Error, RecursionError, MemoryError) as error:
        raise ValueError(f"it cannot be read as labels ({error})") from error
    if len(labels) == classes + 1 and labels[0].lower() in _HEADINGS:
        del labels[0]
    return labels


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            return ast.literal_eval(text)  # Ultralytics and a well-known ImageNet list print a Python dict.
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"it is not valid JSON ({error})") from error


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes nothing but text, so a class called "no" stays one.
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML ({brief(error, 200)})") from error


def from_structure(value: Any) -> list[str]:
    if isinstance(value, list) and value:
        return [_name(item) for item in value]
    if not isinstance(value, Mapping) or not value:
        raise ValueError("it holds no list or mapping of labels")
    for key in (
        "id2label",
        "label_names",
        "labels",
        "names",
        "classes",
        "class_names",
        "idx_to_class",
        "class_to_idx",
        "label2id",
    ):
        if isinstance(value.get(key), list | Mapping):
            return from_structure(value[key])
    if all(isinstance(index, int) for index in value.values()):
        return _in_order([(index, str(name)) for name, index in value.items()])
    if all(str(key).isdecimal() for key in value):
        return _in_order([(int(key), _name(item)) for key, item in value.items()])
    if all(isinstance(index, str) and index.isdecimal() for index in value.values()):
        return _in_order([(int(index), str(name)) for name, index in value.items()])
    if all(_SYNSET.fullmatch(str(key)) for key in value):
        return [_name(value[key]) for key in sorted(value)]
    raise ValueError("its keys and values are not class numbers and names")


def _name(item: Any) -> str:
    if isinstance(item, list | tuple) and item:  # Keras gives [WordNet id, name].
        return _name(item[-1])
    if isinstance(item, Mapping):
        if key := next((key for key in item if key in _HEADINGS), None):
            return str(item[key])
        raise ValueError(f"the entry {item} has no name")
    return "" if item is None else str(item).strip()


def _in_order(numbered: Sequence[tuple[int, str]]) -> list[str]:
    numbers = sorted(number for number, _ in numbered)
    if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise ValueError(f"its {len(numbers)} class numbers, {numbers[0]} to {numbers[-1]}, have gaps or repeats")
    return [name for _, name in sorted(numbered)]


def whole(cell: str) -> str:
    """pandas and spreadsheets write the class number 3 as 3.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell.strip())


def _from_table(lines: list[str], classes: int, *, required: bool) -> list[str] | None:
    """Rows of a class number and a name, in either order. Names hold commas too, so only numbers make it a table."""
    lines = [line for line in lines if not line.lower().startswith(("sep=", "# "))]
    for delimiter in ",;\t":
        table = csv.reader((f"{line} " for line in lines), delimiter=delimiter)  # A quoted name may span lines.
        rows = [[cell.strip() for cell in row if cell.strip()] for row in table]
        for column in (0, -1):
            numbered = [len(row) > 1 and whole(row[column]).isdecimal() for row in rows]
            first = numbered.index(True) if True in numbered else len(rows)
            if first <= 2 and len(rows) - first >= min(2, classes) and all(numbered[first:]):
                heading = [cell.lower() for cell in rows[first - 1]] if first else []
                named = next(
                    (i for i, cell in enumerate(heading) if cell in _HEADINGS and i != column % len(heading)), None
                )
                if (
                    heading[:1] == ["tag_id"] and named is not None
                ):  # A tagger's ids are its site's, and not its outputs'.
                    return [_cell(row, column, named, heading) for row in rows[first:]]
                return _in_order(
                    [(int(whole(row[column])), _cell(row, column, named, heading)) for row in rows[first:]]
                )
    if required:  # One column, in which a spreadsheet quotes the names that hold commas.
        return _from_lines([", ".join(filter(None, map(str.strip, row))).rstrip(";") for row in csv.reader(lines)])
    return None


def _cell(row: list[str], number_column: int, named: int | None, heading: list[str]) -> str:
    if named is not None and len(row) == len(heading):
        return row[named]
    return ", ".join(row[1:] if number_column == 0 else row[:-1])


def _from_lines(lines: list[str]) -> list[str]:
    synsets = [found for line in lines if (found := _SYNSET.fullmatch(line))]
    if lines and len(synsets) == len(lines):
        return [found[2] or imagenet().get(found[1], found[1]) for found in synsets]
    numbered = [(int(found[1]), found[2]) for line in lines if (found := _NUMBERED.fullmatch(line))]
    # Only a count from zero is numbering: "1 euro" and "2 euros" are names.
    if lines and sorted(number for number, _ in numbered) == list(range(len(lines))):
        return _in_order(numbered)
    # "Class 1" and "Class 2" are names too, since nothing else tells them apart.
    last = {found[1]: int(found[2]) for line in lines if (found := _NUMBER_LAST.fullmatch(line))}
    if len(lines) > 1 and sorted(last.values()) in ([*range(len(lines))], [*range(1, len(lines) + 1)]):
        return _in_order([(number, name) for name, number in last.items()])
    return lines
