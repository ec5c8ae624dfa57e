"""Checks that an output file can be written, and replaces it in one step."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tripod.errors import UserError


def check_writable(output: Path, suffix: str) -> None:
    """Before the work that would be lost."""
    if output.suffix != suffix or output.is_dir():
        raise UserError(f"-o is {output}; give a file whose name ends in {suffix}")
    if not os.access(output.absolute().parent, os.W_OK):
        raise UserError(f"cannot write {output}; make its folder, or choose another with -o")


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `output` once it is whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=output.absolute().parent) as folder:
            yield (path := Path(folder, output.name))
            path.replace(output)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another file with -o") from error
