"""Resumes a job from the file of results that an interrupted run left. No other record of progress is kept."""

import csv
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from tripod.errors import UserError
from tripod.inference.methods import Results
from tripod.jobs.inputs import Inputs
from tripod.jobs.layout import Format, Layout, Row
from tripod.jobs.name_list import NameList
from tripod.jobs.origin import Origin
from tripod.jobs.writers import decoded


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """How far an earlier run got with a file of results.

    `done` names the finished images as the file writes them, and `failures` counts those of them that failed. The
    file's first `end` bytes are finished rows, `origin` is their model, and `embedding_size` the length of their
    vectors. Earlier releases did not record the model, and their CSV has no columns for it.
    """

    done: NameList = field(default_factory=NameList)
    failures: int = 0
    end: int = 0
    origin: Origin | None = None
    can_hold_origin: bool = True
    embedding_size: int | None = None

    def difference_from(self, origin: Origin | None, results: Results) -> str | None:
        """Say how the model that gave these results differs from the file's. Returns None if nothing shows that."""
        if origin and self.origin and (difference := origin.difference_from(self.origin)):
            return difference
        size = next((len(each["embedding"]) for each in results if "embedding" in each), None)
        if size and self.embedding_size not in (None, size):
            return f"their embeddings have {self.embedding_size} values, and this model's have {size}"
        return None


@contextmanager
def only_writer(path: Path | None) -> Iterator[None]:
    """Lock a file of results, so that two runs cannot both write its rows. The lock ends if its process is killed."""
    if path is None or (path.exists() and not path.is_file()):
        yield
        return
    lock = FileLock(f"{path.resolve()}.lock")
    try:
        path.parent.stat()  # Locking would make a mistyped folder.
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing {path}; wait for it to end, or give another -o") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; give -o a file in a writable folder") from error
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


class _WrittenNames:
    """Tells whether a name in a file of results is that of one of a job's images."""

    def __init__(self, inputs: Inputs, layout: Layout) -> None:
        self._files, self._shard = NameList(), inputs.shard
        for name in map(layout.written, inputs.files):
            if not self._files.add(name):
                raise UserError(f"two files are both written as {name}, so this cannot be resumed; use .jsonl")
        self._archives = NameList(map(layout.written, inputs.archives))

    def __contains__(self, name: str) -> bool:
        if name in self._files or name in self._archives:
            return True
        prefixes = (name[:place] for place, letter in enumerate(name) if letter == "/")
        return any(each in self._archives for each in prefixes) and self._shard.holds(name)


def progress_in(path: Path, inputs: Inputs, layout: Layout, *, shown: Path | None = None) -> Progress:
    """Read which images a file has results for. Errors name the file as `shown`, if that is given.

    An image's rows follow each other, and may be any number. The last image is done again, since some of its rows may
    be missing.
    """
    own, done, failed, has_own = _WrittenNames(inputs, layout), NameList(), NameList(), False
    heading, old_heading = (layout.heading(has_origin=each).encode() for each in (True, False))
    with path.open("rb") as file:
        first = file.readline(len(heading)) if heading else b""
        if not (heading.startswith(first) or first == old_heading):
            raise foreign(shown or path, "its columns differ")
        has_origin = first != old_heading or heading == old_heading
        columns = layout.columns(has_origin=has_origin)
        end, place, last, has_failed, origin, size = 0, len(first), None, False, None, None
        for number, line in enumerate(file, 1 + bool(heading)):
            if not line.endswith(b"\n") and (heading or b'{"name": '.startswith(line[:9])):
                break
            try:
                row = _csv_row(line, columns) if layout.format == Format.CSV else json.loads(line)
                name = str(row["name"])
                if ("embedding" in row) != layout.embed:
                    raise ValueError
                if layout.embed and size is None:
                    size = len(decoded(row["embedding"]) if layout.is_packed else row["embedding"])
            except (ValueError, LookupError, TypeError, csv.Error):
                raise foreign(shown or path, f"line {number} is no result") from None
            origin = Origin.of(row) or origin
            if name != last:
                if last is not None:
                    done.append(last)
                    if has_failed and last in own:
                        failed.add(last)
                end, last, has_failed, has_own = place, name, False, has_own or name in own
            has_failed = has_failed or bool(row.get("error"))
            place += len(line)
    if last is not None and not has_own:
        remedy = "spell their folder as before" + ", and give the same --shard" * (inputs.shard.count > 1)
        raise foreign(shown or path, f"it names none of these images, but {last}; {remedy}")
    if last is not None and last not in own:  # Its file has gone, so its rows are all there will be.
        end = place
    return Progress(
        done=done,
        failures=len(failed),
        end=end,
        origin=origin,
        can_hold_origin=has_origin or not end,
        embedding_size=size,
    )


def _csv_row(line: bytes, columns: tuple[str, ...]) -> Row:
    (cells,) = csv.reader([line.decode()])
    return dict(zip(columns, cells, strict=True))


def foreign(path: Path, reason: str) -> UserError:
    return UserError(f"{path} was not written by this command ({reason}); give the same options, or another -o")
