"""Checks that an output file can be written, and replaces it in one step."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tripod.errors import UserError


def check_writable(output: Path, suffix: str) -> None:
    """Raise `UserError` if `output` has another suffix or cannot be written. Call it before any long work."""
    if output.suffix != suffix or output.is_dir():
        raise UserError(f"-o is {output}; give a file whose name ends in {suffix}")
    if not os.access(output.absolute().parent, os.W_OK):
        raise UserError(f"cannot write {output}; make its folder, or choose another with -o")


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. That file replaces `output` if the block ends without an error."""
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=output.absolute().parent) as folder:
            yield (path := Path(folder, output.name))
            path.replace(output)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another file with -o") from error
