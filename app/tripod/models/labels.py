"""Reads label files, in the forms in which people have them."""

import ast
import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
_STRUCTURE = re.compile(r"""\{|\[\s*[\[({"']|\(\s*["']""")
_UNQUOTED_LIST = re.compile(r"\[[^\[\],]*,[^\[\]]*\]")
_YAML_NAMES = re.compile(r"^names:", re.MULTILINE)
_HEADINGS = frozenset(
    {"label", "labels", "name", "names", "class", "classes", "class_name", "category", "display_name"}
)


# Keys under which a list of labels is kept, in order of preference.
_BY_OUTPUT, _BY_NAME = ("id2label", "idx_to_class"), ("class_to_idx", "label2id")
_LIST_KEYS = ("id2label", "label_names", "labels", "names", "classes", "class_names", "idx_to_class", *_BY_NAME)

Names = list[str] | dict[str, str]
"""Labels in the order of the outputs, or keyed by a number, a WordNet id or the name of a training folder."""


class OffsetMissing(UserError):
    """The list has one label fewer than the model has outputs."""


@cache
def imagenet() -> dict[str, str]:
    """Maps the WordNet id of each of ImageNet's 1000 classes to its name, in the order that models use."""
    lines = (files(__package__) / "imagenet.txt").read_text(encoding="utf-8").splitlines()
    return {line[:9]: line[10:] for line in lines}


def load_labels(setting: str | Sequence[str], classes: int) -> list[str]:
    """Reads the `labels` setting for a model that has no class names of its own."""
    names = read_names(setting, classes)
    with blamed_on(setting):
        return in_order(names)


def read_names(setting: str | Sequence[str], classes: int, notes: list[str] | None = None) -> Names:
    """Reads the `labels` setting. `classes`, 0 if unknown, only tells a heading from a label; the caller counts."""
    if not isinstance(setting, str):
        return list(setting)
    if setting == "imagenet":
        return ["background"] * (classes == 1001) + list(imagenet().values())
    path = Path(setting)
    with blamed_on(setting):
        return _parse(read_text(path, notes), classes, path.suffix.lower())


@contextmanager
def blamed_on(setting: object) -> Iterator[None]:
    """Turns the `ValueError` of a list that cannot be read into a message that names its file."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{setting}: {error}; give one label on each line, or a JSON list") from error


def parse_labels(text: str, classes: int, suffix: str = "") -> list[str]:
    """Reads labels from the text of a file, or of a model's metadata. Raises `ValueError`."""
    return in_order(_parse(text, classes, suffix))


def from_structure(value: Any, key: str = "") -> list[str]:
    """Reads labels from a list or a mapping that was stored under `key`. Raises `ValueError`."""
    return in_order(names_in(value, key))


def in_order(names: Names) -> list[str]:
    """Puts keyed labels in the order of their numbers. Raises `ValueError` if the keys give no order."""
    if isinstance(names, list):
        return names
    if all(key.isdecimal() for key in names):
        return _by_number(names.items())
    if all(_SYNSET.fullmatch(key) for key in names):
        return list(names.values())
    raise ValueError("its keys and values are not class numbers and names")


def _parse(text: str, classes: int, suffix: str) -> Names:
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()
    bare = _BESIDE_JSON.sub("", text).strip()
    try:
        if _STRUCTURE.match(bare) or (suffix == ".json" and bare.startswith("[")):
            return names_in(_literal(bare))
        if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text) or _UNQUOTED_LIST.fullmatch(text):
            return names_in(_yaml(text))
        if found := _PART_OF_JSON.search(text):
            raise ValueError(f"it seems to hold JSON among other text (at {found[0].strip()[:40]!r}); remove that text")
        lines = [line.strip() for line in text.split("\n") if line.strip(" \t,;") and not line.startswith("```")]
        if len(lines) == 1 and classes != 1:
            names = _from_lines(_cells(lines[0]))
        else:
            names = _from_table(lines, classes, required=suffix in (".csv", ".tsv")) or _from_lines(lines)
    except (csv.Error, RecursionError, MemoryError) as error:
        raise ValueError(f"it cannot be read as labels ({error})") from error
    has_heading = isinstance(names, list) and classes and len(names) == classes + 1 and names[0].lower() in _HEADINGS
    return list(names)[1:] if has_heading else names


def _cells(line: str) -> list[str]:
    """Splits a list that was written on one line, such as `cat,dog,fox`."""
    delimiter = next((each for each in "\t;" if each in re.sub(r'"[^"]*"', "", line)), ",")
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in row if cell.strip()]
    if len(cells) > 1 and {cell.lower() for cell in cells} <= _HEADINGS | {"id", "index", "idx", "class_id"}:
        raise ValueError("it has a heading and no labels")
    return cells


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


def names_in(value: Any, key: str = "") -> Names:
    """Finds the labels in a list or a mapping. `key`, under which it was stored, may say which way a mapping runs."""
    if isinstance(value, list | tuple) and value:
        return [_name(item) for item in value]
    if not isinstance(value, Mapping) or not value:
        raise ValueError("it holds no list or mapping of labels")
    for inner in _LIST_KEYS:
        if isinstance(value.get(inner), list | tuple | Mapping):
            return names_in(value[inner], inner)
    if key not in _BY_OUTPUT and _gives_numbers(value, is_stated=key in _BY_NAME):
        return _by_number((str(number), str(name)) for name, number in value.items())
    names = {str(own): _name(value[own]) for own in sorted(value, key=str)}
    return in_order(names) if key in _BY_OUTPUT else names


def _gives_numbers(value: Mapping[Any, Any], *, is_stated: bool) -> bool:
    """Returns whether a mapping runs from names to class numbers. Names may be numbers too, as folders often are."""
    if not all(str(number).isdecimal() for number in value.values()):
        return False
    if is_stated or not all(str(name).isdecimal() for name in value):
        return True
    keys_count, values_count = _counts_from(0, map(str, value)), _counts_from(0, map(str, value.values()))
    return values_count if keys_count != values_count else all(isinstance(each, int) for each in value.values())


def _counts_from(start: int, numbers: Iterable[str]) -> bool:
    found = sorted(map(int, numbers))
    return found == list(range(start, start + len(found)))


def _name(item: Any) -> str:
    if isinstance(item, list | tuple) and item:  # Keras gives [WordNet id, name].
        return _name(item[-1])
    if isinstance(item, Mapping):
        if key := next((key for key in item if key in _HEADINGS), None):
            return str(item[key])
        raise ValueError(f"the entry {item} has no name")
    return "" if item is None else str(item).strip()


def _by_number(pairs: Iterable[tuple[str, str]]) -> list[str]:
    numbered = sorted((int(number), name) for number, name in pairs)
    first, last = numbered[0][0], numbered[-1][0]
    if first > 1 or not _counts_from(first, (str(number) for number, _ in numbered)):
        raise ValueError(f"its {len(numbered)} class numbers, {first} to {last}, have gaps or repeats")
    return [name for _, name in numbered]


def whole(cell: str) -> str:
    """Returns a cell with 3.0 written as 3, since pandas and spreadsheets write class numbers that way."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell.strip())


def _from_table(lines: list[str], classes: int, *, required: bool) -> Names | None:
    """Reads rows of a class number and a name, in either order.

    Names can hold commas too, so only a column of numbers makes a file a table.
    """
    lines = [line for line in lines if not line.lower().startswith(("sep=", "# "))]
    for delimiter in ",;\t":
        table = csv.reader((f"{line} " for line in lines), delimiter=delimiter)  # A quoted name may span lines.
        rows = [[cell.strip() for cell in row if cell.strip()] for row in table]
        for column in (-1, 0) if _ends_count_outputs(rows) else (0, -1):
            if names := _from_column(rows, column, classes):
                return names
    if required:  # One column, in which a spreadsheet quotes the names that hold commas.
        return _from_lines([", ".join(filter(None, map(str.strip, row))).rstrip(";") for row in csv.reader(lines)])
    return None


def _ends_count_outputs(rows: list[list[str]]) -> bool:
    """Returns whether, in rows of two numbers such as a folder and its index, only the last counts from zero."""
    ends = [(whole(row[0]), whole(row[-1])) for row in rows if len(row) == 2]
    ends = [pair for pair in ends if "".join(pair).isdecimal()]
    return _counts_from(0, (last for _, last in ends)) and not _counts_from(0, (first for first, _ in ends))


def _from_column(rows: list[list[str]], column: int, classes: int) -> Names | None:
    """Returns the names keyed by one column, or None unless that column is all numbers.

    Up to two lines of heading may come first.
    """
    numbered = [len(row) > 1 and whole(row[column]).isdecimal() for row in rows]
    if True not in numbered[:3] or not all(numbered[(first := numbered.index(True)) :]):
        return None
    heading, body = [cell.lower() for cell in rows[first - 1]] if first else [], rows[first:]
    if len(body) == 1 and classes != 1 and not (len(heading) > 1 and _HEADINGS.intersection(heading)):
        return None
    if heading and column == 0 and all(len(row) == len(heading) + 1 for row in body):
        heading.insert(0, "")  # pandas gives its index no heading.
    named = next((i for i, cell in enumerate(heading) if cell in _HEADINGS and i != column % len(heading)), None)
    names = [_cell(row, column, named, heading) for row in body]
    if heading[:1] == ["tag_id"] and named is not None:  # A tagger's ids are its site's, and not its outputs'.
        return names
    keyed = dict(zip((whole(row[column]) for row in body), names, strict=True))
    if len(keyed) < len(body):
        raise ValueError(f"its {len(body)} class numbers have gaps or repeats")
    return keyed


def _cell(row: list[str], number_column: int, named: int | None, heading: list[str]) -> str:
    if named is not None and len(row) == len(heading):
        return row[named]
    return ", ".join(row[1:] if number_column == 0 else row[:-1])


def _from_lines(lines: list[str]) -> Names:
    synsets = {
        found[1]: found[2] or imagenet().get(found[1], found[1]) for found in map(_SYNSET.fullmatch, lines) if found
    }
    if len(synsets) == len(lines):
        return synsets or []
    numbered = {found[1]: found[2] for found in map(_NUMBERED.fullmatch, lines) if found}
    # Only a count from zero is numbering: "1 euro" and "2 euros" are names.
    if len(numbered) == len(lines) and _counts_from(0, numbered):
        return numbered
    # "Class 1" and "Class 2" are names too, since nothing else tells them apart.
    last = {found[1]: found[2] for found in map(_NUMBER_LAST.fullmatch, lines) if found}
    if len(last) == len(lines) > 1 and any(_counts_from(start, last.values()) for start in (0, 1)):
        return {number: name for name, number in last.items()}
    return lines
