"""Writes embeddings as numpy's .npz file, and reads them back to resume it, without holding any array whole."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tripod.jobs.journal import Journal
from tripod.jobs.layout import PART_FIELDS, Layout, Row

_ARRAYS = {
    "name": "names",
    "embedding": "embeddings",
    "device": "devices",
    "region": "regions",
    "frame": "frames",
    "seconds": "seconds",
}
_TEXT = ("name", "device")
_TYPES = {"embedding": "<f4", "region": "<i8", "frame": "<i8", "seconds": "<f8"}
# An array has no empty cells, and a page of a TIFF has no time.
_ABSENT: Row = {"region": [0] * 4, "frame": 0, "seconds": math.nan}


def holds_embeddings(path: Path) -> bool:
    """Say whether a file has the arrays that `pack` writes, and no others."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        found = {Path(name).stem for name in archive.namelist()}
        return found - {_ARRAYS[key] for key in PART_FIELDS} == {"names", "embeddings", "devices"}
    return False


def pack(journal: Journal, path: Path, layout: Layout) -> None:
    """Write a journal's rows to `path`, with a pass for each array. The zip's comment names the model."""
    count, lengths = 0, {"name": 1, "device": 1, "embedding": 0}
    for rows in journal.batches():
        count += len(rows)
        lengths = {key: max(most, *(len(row[key]) for row in rows)) for key, most in lengths.items()}
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps(journal.origin).encode()
        for column in layout.columns():
            dtype = f"<U{lengths[column]}" if column in _TEXT else _TYPES[column]
            shape = {"embedding": (count, lengths["embedding"]), "region": (count, 4)}.get(column, (count,))
            with archive.open(f"{_ARRAYS[column]}.npy", "w", force_zip64=True) as file:
                npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
                for rows in journal.batches():
                    file.write(np.array([row.get(column, _ABSENT.get(column)) for row in rows], dtype).tobytes())


def unpack(path: Path, layout: Layout) -> Iterator[Row]:
    """Yield the rows that `pack` or an earlier release wrote. Raises `ValueError` for any other file."""
    columns = layout.columns()
    try:
        with zipfile.ZipFile(path) as archive:
            if set(archive.namelist()) != {f"{_ARRAYS[column]}.npy" for column in columns}:
                raise ValueError("its arrays differ")
            origin = json.loads(archive.comment or "{}")
            for cells in zip(*(_cells(archive.open(f"{_ARRAYS[column]}.npy")) for column in columns), strict=True):
                yield dict(zip(columns, cells, strict=True)) | origin
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError("it is no .npz file, or is damaged") from error


def _cells(file: IO[bytes]) -> Iterator[Any]:
    """Yield the rows of one .npy file as Python's own values."""
    with file:
        npy.read_magic(file)
        shape, is_by_column, dtype = npy.read_array_header_1_0(file)
        if is_by_column or not shape:
            raise ValueError("its arrays differ")
        for _ in range(shape[0]):
            data = file.read(dtype.itemsize * math.prod(shape[1:]))
            yield np.frombuffer(data, dtype).reshape(shape[1:]).tolist()
