"""Where a job's results go: standard output, a file that grows row by row, or a file that is packed from a journal."""

import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from tripod.errors import UserError
from tripod.jobs import npz
from tripod.jobs.inputs import Inputs
from tripod.jobs.journal import Journal
from tripod.jobs.layout import Format, Layout
from tripod.jobs.output_files import replacing
from tripod.jobs.resume import Progress, foreign, only_writer, progress_in
from tripod.jobs.writers import Table, writer_for

log = logging.getLogger(__name__)


class Destination:
    """The open end of a job's results. `progress` is what an earlier run left there."""

    def __init__(self, path: Path | None, layout: Layout, progress: Progress) -> None:
        self._path, self._layout, self.progress = path, layout, progress
        self.is_written = False

    @contextmanager
    def writing(self) -> Iterator[Table]:
        """Yield the format's writer, on standard output or after the file's finished rows."""
        writer, progress = writer_for(self._layout), self.progress
        if self._path is None:
            self.is_written = True
            yield writer(sys.stdout, self._layout)
            return
        try:
            if self._path.is_file():
                os.truncate(self._path, progress.end)
            with self._path.open("a", encoding="utf-8", newline="") as file:
                self.is_written = True
                yield writer(file, self._layout, is_new=not progress.end, has_origin=progress.can_hold_origin)
        except OSError as error:
            detail = f"cannot write {self._path}: {error.strerror}"
            raise UserError(f"{detail}; mend that, and carry on with --resume") from error


@contextmanager
def destination(output: Path | None, layout: Layout, inputs: Inputs, *, resume: bool) -> Iterator[Destination]:
    """Lock `output` and find its progress. Raises `UserError` if the job may not write to it."""
    if resume and (not output or not layout.is_resumable or "-" in inputs.files):
        endings = "FILE.npz, FILE.parquet or FILE.jsonl" if layout.embed else "FILE.csv, FILE.jsonl or FILE.parquet"
        raise UserError(f"--resume carries on with a file of results for named images; add -o {endings}")
    if layout.format == Format.PARQUET and not importlib.util.find_spec("pyarrow"):
        raise UserError("Parquet needs pyarrow; run: pip install 'tripod-server[parquet]'")
    if layout.is_packed and (not output or (output.exists() and not output.is_file())):
        raise UserError(f"the format {layout.format} needs an ordinary file; add -o FILE.{layout.format}")
    with only_writer(output):
        if output and layout.is_packed:
            with _packed(output, layout, inputs, resume=resume) as opened:
                yield opened
        else:
            yield Destination(output, layout, _progress(output, output, layout, inputs, resume=resume))


@contextmanager
def _packed(output: Path, layout: Layout, inputs: Inputs, *, resume: bool) -> Iterator[Destination]:
    """Collect the rows in a journal, and pack them into `output` when the job ends, even if it is interrupted.

    A run that is killed, or cannot pack, leaves the journal. It then holds every row, so `--resume` prefers it.
    """
    journal = Journal(output)
    was_left, is_replacing = _has_bytes(journal.path), _has_bytes(output) and not resume
    if is_replacing and layout.format != Format.NPZ:
        raise _exists(output)
    if is_replacing and not npz.holds_embeddings(output):
        raise UserError(f"{output} exists, and tripod embed did not write it; move it away, or give -o another name")
    if resume and not was_left and _has_bytes(output):
        try:
            journal.start_from(_packer(layout).unpack(output, layout), layout)
        except (ValueError, TypeError) as error:
            raise foreign(output, str(error)) from error
    opened = None
    try:
        progress = _progress(journal.path, journal.path if was_left else output, layout, inputs, resume=resume)
        yield (opened := Destination(journal.path, layout, progress))
    except BaseException:
        if opened and opened.is_written:
            if not is_replacing:  # A part must not take the place of an earlier run's whole file.
                _pack(journal, output, layout)
            log.warning("%s holds the results so far; carry on with --resume", journal.path if is_replacing else output)
        elif not was_left:
            journal.path.unlink(missing_ok=True)
        raise
    _pack(journal, output, layout)


def _pack(journal: Journal, output: Path, layout: Layout) -> None:
    try:
        with replacing(output) as path:
            _packer(layout).pack(journal, path, layout)
    except UserError:
        log.warning("%s keeps the results; carry on with --resume", journal.path)
        raise
    journal.path.unlink()


def _packer(layout: Layout) -> ModuleType:
    if layout.format == Format.NPZ:
        return npz
    from tripod.jobs import parquet

    return parquet


def _progress(path: Path | None, shown: Path | None, layout: Layout, inputs: Inputs, *, resume: bool) -> Progress:
    """Find which images `path` has results for already. Messages name the file as `shown`."""
    if not (path and _has_bytes(path)):
        return Progress()
    if not resume:
        raise _exists(path)
    try:
        found = progress_in(path, inputs, layout, shown=shown)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    log.info("%s has %d images already", shown, len(found.done))
    if found.end and not found.origin:
        log.warning("%s does not say which model its rows are from; make sure that it is still the same one", shown)
    return found


def _has_bytes(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _exists(path: Path) -> UserError:
    return UserError(f"{path} exists; add --resume to carry on with it, or remove it")
