"""Reads labelled images for `teach`, `eval` and `compare`: a folder for each class, or a CSV of files and labels."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.images.files import images_in, is_image, near
from tripod.models.class_names import class_index, plain
from tripod.models.labels import whole
from tripod.models.sources import listed
from tripod.text import nearest, printable, read_text

log = logging.getLogger(__name__)

# Where a heading row has several of these, the earliest in the list counts.
_FILE_HEADINGS = ("file", "filename", "file name", "path", "image", "name")
_CLASS_HEADINGS = ("label", "label index", "class", "index", "category", "target")
_MOST_LINES_ABOVE_HEADING = 50
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{1,4}")
# What Tripod's own CSVs put before text that a spreadsheet would run as a formula.
_FORMULA_GUARD = re.compile(r"""(^|[;\n])'(?=[\s"]*[=+\-@]|[\t\n])""")
_ESCAPED_CHARACTER = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|[tnr])")


@dataclass(frozen=True, slots=True, kw_only=True)
class Labelled:
    """The images of a folder or a CSV file.

    `labels` gives each image's label by its path. `classes` also has the labels of folders that are empty.
    `unlabelled` are the images that have no label.
    """

    source: Path
    labels: Mapping[str, str]
    classes: Sequence[str]
    unlabelled: Sequence[str]


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled image, with its label as indices of a model's classes.

    `classes` is empty for "none of these", and has several if they share the label, as ImageNet's two cranes do.
    """

    path: Path
    classes: frozenset[int]


def read_labelled(source: Path) -> Labelled:
    """Read a folder or a CSV file. Every spelling of "none of these" becomes `NONE_OF_THESE`."""
    return _from_folder(source) if source.is_dir() else _from_csv(source)


def require_labels(labelled: Labelled) -> Labelled:
    """Return `labelled`, after logging how many images are skipped. Raises `UserError` if no image has a label."""
    if not labelled.labels:
        raise UserError(
            f"{labelled.source} holds no labelled image; give a folder of folders, one for each class, "
            "or a CSV with the columns name and label"
        )
    if skipped := labelled.unlabelled:
        log.warning("Skipping %d images that have no label, such as %s", len(skipped), skipped[0])
    return labelled


def read_examples(source: Path, labels: Sequence[str]) -> list[Example]:
    """Read labelled images for a model whose classes are `labels`."""
    return examples_for(require_labels(read_labelled(source)), labels)


def examples_for(labelled: Labelled, labels: Sequence[str]) -> list[Example]:
    """Match each image's label to a model's classes. Raises `UserError` for a label that the model lacks."""
    finder, classes = ClassFinder(labels), {NONE_OF_THESE: frozenset[int]()}
    for name in dict.fromkeys(labelled.labels.values()):
        if name not in classes and not classes.setdefault(name, finder.called(name)):
            raise UserError(
                f"{labelled.source}: the model has no class {name!r}; the nearest is {finder.nearest(name)!r}. "
                f"Use its labels (see --labels), class numbers from 0, or {NONE_OF_THESE!r}"
            )
    return [Example(Path(path), classes[name]) for path, name in labelled.labels.items()]


class ClassFinder:
    """Finds a model's classes by the names that a folder or a CSV file gives them."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._written = [*map(_tidy, labels)]
        self._index = class_index(self._written) | class_index(labels)

    def called(self, name: str) -> frozenset[int]:
        """Return the indices that a name stands for. Of labels such as "A" and "a", the exact one wins.

        A class may really be called 2.0, so class 2 is tried second.
        """
        found = self._index.get(plain(name)) or self._index.get(plain(whole(name)), set())
        return frozenset({index for index in found if self._written[index] == name} or found)

    def nearest(self, name: str) -> str:
        return nearest(name, self._index)


def _tidy(label: str) -> str:
    return NONE_OF_THESE if plain(label) == NONE_OF_THESE else printable(unicodedata.normalize("NFC", label))


def _from_folder(folder: Path) -> Labelled:
    entries = [each for each in listed(folder) if not each.name.startswith(".") and each.name != "__MACOSX"]
    classes = {each: _tidy(each.name) for each in entries if each.is_dir()}
    return Labelled(
        source=folder,
        labels={path: label for each, label in classes.items() for path in images_in(each)},
        classes=[*dict.fromkeys(classes.values())],
        unlabelled=[str(each) for each in entries if each not in classes and is_image(str(each))],
    )


def _from_csv(path: Path) -> Labelled:
    # A CSV that the console saved names a dropped folder's files with that folder's own name first.
    folders = [path.parent, path.with_suffix(""), Path(), Path(os.path.normpath(path.parent / ".."))]
    first_rows: dict[str, str] = {}
    rows = _names_and_labels(path, folders)
    found = {name: _locate(name, folders) for name in dict.fromkeys(name for name, _ in rows)}
    for name, cell in rows:
        label = _FORMULA_GUARD.sub(r"\1", cell.strip()).replace("\u00a0", " ")
        first_rows.setdefault(found[name], _tidy(label))
    if repeats := len(rows) - len(first_rows):
        log.info("%s: a file's first row counts, so %d later rows are passed over", path, repeats)
    labels = {name: label for name, label in first_rows.items() if label}
    return Labelled(
        source=path,
        labels=labels,
        classes=sorted(set(labels.values())),
        unlabelled=[name for name in first_rows if name not in labels],
    )


def _locate(cell: str, folders: list[Path]) -> str:
    """Return the path of the file that a cell names, as it is written or with Tripod's own escapes undone."""
    unguarded = _FORMULA_GUARD.sub(r"\1", cell)
    for spelling in dict.fromkeys((cell, unguarded, _ESCAPED_CHARACTER.sub(_character, unguarded))):
        if os.path.exists(path := near(spelling, folders)):
            return path
    return near(unguarded, [])


def _character(escape: re.Match[str]) -> str:
    """Undo one escape of `text.printable`. Above ASCII, `\\xe9` is a byte of a name that is not UTF-8."""
    character = escape[0].encode().decode("unicode_escape")
    return chr(0xDC00 + ord(character)) if "\x80" <= character <= "\xff" else character


def _names_and_labels(path: Path, folders: list[Path]) -> list[tuple[str, str]]:
    """Return the two cells that matter of each row, without the heading and any title above it."""
    text = read_text(path)
    top = "\n".join(text.split("\n", _MOST_LINES_ABOVE_HEADING)[:_MOST_LINES_ABOVE_HEADING])
    try:
        delimiter = max(",;\t", key=lambda each: _likeness(_rows(top, each)))
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({error}); give it the columns name and label") from error

    def names_a_file(cell: str) -> bool:
        return bool(cell.strip()) and (bool(_FILE_NAME.fullmatch(cell.strip())) or os.path.isfile(near(cell, folders)))

    above = rows[:_MOST_LINES_ABOVE_HEADING]
    start = next((place + 1 for place, row in enumerate(above) if None not in _columns(row)), 0)
    start = start or next((place for place, row in enumerate(above) if any(map(names_a_file, row))), 0)
    file, label = _columns(rows[start - 1]) if start else (None, None)
    if None in (file, label):
        first = rows[start] if start < len(rows) else []
        file = next((place for place, cell in enumerate(first) if names_a_file(cell)), 0) if file is None else file
        label = (0 if file and file == len(first) - 1 else file + 1) if label is None else label
        log.info("%s: reading files from column %d and labels from column %d", path, file + 1, label + 1)
    assert file is not None and label is not None
    pairs = [
        (row[file] if file < len(row) else "", row[label] if label < len(row) else "")
        for row in rows[start:]
        if not (row[0].startswith("# ") and not os.path.isfile(near(row[0], folders)))
    ]
    if nameless := [cell for name, cell in pairs if not name.strip()]:
        log.warning("%s: skipping %d rows that name no file", path, len(nameless))
    return [(name, cell) for name, cell in pairs if name.strip()]


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter)
    return [row for row in rows if any(map(str.strip, row))]


def _likeness(rows: Sequence[Sequence[str]]) -> tuple[bool, int]:
    """Rank a delimiter by the rows that it gives: first by a heading, then by the cells that hold just a file name."""
    has_heading = any(None not in _columns(row) for row in rows)
    return has_heading, sum((len(row) > 1) + any(_FILE_NAME.fullmatch(cell.strip()) for cell in row) for row in rows)


def _columns(row: Sequence[str]) -> tuple[int | None, int | None]:
    """Return the columns of the file and of the label, as far as this row is a heading that names them."""
    cells = [*map(plain, row)]
    file, label = (
        next((cells.index(name) for name in names if name in cells), None)
        for names in (_FILE_HEADINGS, _CLASS_HEADINGS)
    )
    return file, label
