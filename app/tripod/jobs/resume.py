"""Resumes a job from the file of results that an interrupted run left. No other record of progress is kept."""

import csv
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tripod.errors import UserError
from tripod.jobs.origin import ORIGIN_FIELDS, Origin
from tripod.jobs.writers import csv_heading, inert


@dataclass(frozen=True, slots=True)
class Progress:
    """How far an earlier run got with a file of results.

    `left` are the images still to do, and `failures` counts the finished ones that failed. The file's first `end` bytes
    are finished rows, and `origin` is their model. Earlier releases did not record the model, and their CSV has no
    columns for it.
    """

    left: Sequence[str]
    failures: int = 0
    end: int = 0
    origin: Origin | None = None
    can_hold_origin: bool = True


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


def progress_in(path: Path, names: Sequence[str], *, is_csv: bool, has_regions: bool) -> Progress:
    """Read which of `names` a file has results for. The last image is done again, since its rows may be incomplete."""
    written = {name: inert(name) if is_csv else name for name in names}
    if twins := [shown for shown, count in Counter(written.values()).items() if count > 1]:
        raise UserError(f"two files are both written as {twins[0]} in CSV, so it cannot be resumed; use .jsonl")
    heading, old_heading = (csv_heading(has_regions=has_regions, has_origin=each).encode() for each in (True, False))
    failed: dict[str, bool] = {}
    with path.open("rb") as file:
        first = file.readline(len(heading)) if is_csv else b""
        if not (heading.startswith(first) or first == old_heading):
            raise _foreign(path, "its columns differ")
        end, last, origin, has_origin = 0, None, None, first != old_heading
        place = len(first)
        for number, line in enumerate(file, 1 + is_csv):
            if not line.endswith(b"\n") and (is_csv or b'{"name": '.startswith(line[:9])):
                break
            try:
                name, has_failed, own = _csv_row(line, has_origin=has_origin) if is_csv else _json_row(line)
            except (ValueError, LookupError, TypeError, csv.Error):
                raise _foreign(path, f"line {number} is no result") from None
            origin = own or origin
            if name != last:
                end, last = place, name
            failed[name] = failed.get(name, False) or has_failed
            place += len(line)
    if failed and failed.keys().isdisjoint(written.values()):
        raise _foreign(path, f"it names none of these images, but {last}; spell their folder as before")
    if last in written.values():
        del failed[last or ""]
    elif last is not None:  # Its file has gone, so its rows are all there will be.
        end = place
    left = [name for name in names if written[name] not in failed]
    return Progress(
        left, sum(failed.get(shown, False) for shown in written.values()), end, origin, has_origin or not end
    )


def cut(path: Path, progress: Progress) -> None:
    """Truncate a file of results after its last finished image."""
    if path.is_file():
        os.truncate(path, progress.end)


def _csv_row(line: bytes, *, has_origin: bool) -> tuple[str, bool, Origin | None]:
    (row,) = csv.reader([line.decode()])
    fields = dict(zip(ORIGIN_FIELDS, row[8:][-len(ORIGIN_FIELDS) :], strict=True)) if has_origin else {}
    return row[0], bool(row[7]), Origin.of(fields)


def _json_row(line: bytes) -> tuple[str, bool, Origin | None]:
    result = json.loads(line)
    return str(result["name"]), "error" in result, Origin.of(result)


def _foreign(path: Path, reason: str) -> UserError:
    return UserError(f"{path} was not written by this command ({reason}); give the same options, or another -o")
