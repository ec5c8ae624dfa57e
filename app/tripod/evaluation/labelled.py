"""Labelled images: a folder for each class, or a CSV of files and classes."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tripod.errors import UserError
from tripod.images.files import images_in, near
from tripod.models.class_names import class_index, plain
from tripod.models.labels import whole
from tripod.text import nearest, read_text

_FILE_HEADINGS = ("file", "filename", "file_name", "path", "image")
_CLASS_HEADINGS = ("label", "label_index", "class", "index", "category", "target")


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled image. `classes` has several indices if they share its label, as ImageNet's two cranes do."""

    path: Path
    classes: frozenset[int]


def read_examples(source: Path, labels: Sequence[str]) -> list[Example]:
    if source.is_dir():
        folders = [each for each in sorted(source.iterdir()) if each.is_dir() and not each.name.startswith(".")]
        rows = [(path, folder.name) for folder in folders for path in images_in(folder)]
    else:
        rows = _rows(source)
    if not rows:
        raise UserError(
            f"{source} holds no labelled image; give a folder with a folder for each class, or a CSV of file,label"
        )
    index = class_index(labels)
    # A class may really be called 2.0.
    rows = [(path, name if plain(name) in index else whole(name)) for path, name in rows]
    for _, name in rows:
        if plain(name) not in index:
            raise UserError(
                f"{source}: the model has no class {name!r}; the nearest is {nearest(name, index)!r}. "
                "Use its labels (see --labels), or class numbers from 0"
            )
    return [Example(Path(path), frozenset(index[plain(name)])) for path, name in rows]


def _rows(path: Path) -> list[tuple[str, str]]:
    lines = [
        line
        for line in read_text(path).split("\n")
        if line.strip(" \t,;") and not line.lower().startswith(("sep=", "# "))
    ]
    if not lines:
        return []
    delimiter = max(",;\t", key=lines[0].count)
    try:
        rows = list(csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({error}); give rows of file,label") from error
    heading = [cell.strip().lower() for cell in rows[0]]
    columns = [
        next((heading.index(n) for n in names if n in heading), None) for names in (_FILE_HEADINGS, _CLASS_HEADINGS)
    ]
    file, label = columns[0] or 0, 1 if columns[1] is None else columns[1]
    rows = rows[columns[0] is not None :]
    if short := [row for row in rows if len(row) <= max(file, label)]:
        raise UserError(f"{path}: the row {short[0]} has no label; give rows of file,label")
    return [(near(row[file], [path.parent, path.with_suffix(""), Path()]), row[label]) for row in rows]
