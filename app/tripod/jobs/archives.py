"""Reads the images of tar and zip archives in place, in one pass. No member's name is ever used as a path."""

import gzip
import logging
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from tripod.errors import Code, RequestError
from tripod.images.files import PassedOver, has_image_name, has_video_name
from tripod.images.signatures import format_of
from tripod.inference.request import Unreadable
from tripod.jobs.name_list import NameList
from tripod.text import printable
from tripod_backends.toolkit import size_text

log = logging.getLogger(__name__)

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")
_LEADING = re.compile(r"^(?:\.?/)+")
_HIDDEN_FOLDER = re.compile(r"(?:^|/)\.(?!\.?/)[^/]*/")
_MOST_HEADER_BYTES = 1 << 20
_ZERO_BLOCK = bytes(tarfile.BLOCKSIZE)
# A tar ends in a few blocks of zeros. Far more are what is left of a download that did not finish.
_MOST_ZERO_BLOCKS = (16 << 20) // tarfile.BLOCKSIZE
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RuntimeError)


class Member(NamedTuple):
    """A file in an archive. `read` works only until the next member is asked for."""

    name: str
    read: Callable[[], bytes | Unreadable]


def is_archive(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def images_of(archive: str, max_bytes: int, *, with_videos: bool = False) -> Iterator[Member | None]:
    """Yield an archive's images in their stored order, named `ARCHIVE/MEMBER`, and None for each other member.

    Members are chosen as a folder's files are. Raises `RequestError` at the place where the archive turns out to be
    unreadable, and so does `read`, since nothing after that place can be found.
    """
    others, seen, repeats = PassedOver(), NameList(), 0
    members = _zip_members if archive.lower().endswith(".zip") else _tar_members
    try:
        for inner, read in members(archive, max_bytes):
            inner = _LEADING.sub("", inner)
            name = f"{archive}/{inner}"
            base = inner.rpartition("/")[2]
            is_wanted_video = with_videos and has_video_name(base)
            is_image = not _HIDDEN_FOLDER.search(inner) and (is_wanted_video or has_image_name(base))
            if is_image is None and isinstance(data := read(), bytes) and format_of(data):
                is_image, read = True, partial(bytes, data)
            if not is_image:
                others.add(name)
                yield None
                continue
            first = name
            while not seen.add(printable(name)):  # Resuming knows an image by its name alone.
                repeats += 1
                name = f"{first}#{repeats}"
            yield Member(name, partial(_translated, read))
    except (OSError, *_DAMAGE) as error:
        raise _unreadable(error) from error
    others.log()
    if repeats:
        log.warning("%s repeats the names of %d images, so each of those has # and a number added", archive, repeats)
    if not len(seen):
        log.warning("%s holds no image", archive)


def _translated(read: Callable[[], bytes | Unreadable]) -> bytes | Unreadable:
    try:
        return read()
    except (OSError, *_DAMAGE) as error:
        raise _unreadable(error) from error


def _unreadable(error: Exception) -> RequestError:
    if isinstance(error, OSError) and error.strerror:
        return RequestError("bad_request", f"cannot read the archive: {error.strerror}; check its path")
    detail = f"the archive is damaged, cut short or of another kind than its name says ({error}); copy it again"
    return RequestError("bad_request", detail)


def _refusal(code: Code, detail: str) -> Unreadable:
    return Unreadable(RequestError(code, detail))


def _size_refusal(size_bytes: int, max_bytes: int) -> Unreadable | None:
    if size_bytes > max_bytes:
        return _refusal("too_large", f"the file is over {size_text(max_bytes)}; shrink it, or raise --max-body")
    return None if size_bytes else _refusal("empty_image", "the file is empty; make the archive again")


class _Headers:
    """The file that `tarfile` reads its headers from.

    `tarfile` reads an extended header of any size into memory, and takes a damaged header for the archive's end. So
    this bounds each read, and keeps the last one to tell the two ends apart.
    """

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.last = b""

    def read(self, size_bytes: int) -> bytes:
        if not 0 <= size_bytes <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header is over {size_text(_MOST_HEADER_BYTES)}")
        self.last = self._file.read(size_bytes)
        return self.last


def _tar_members(archive: str, max_bytes: int) -> Iterator[Member]:
    """Yield the files of a tar, or of several that were joined end to end, as WebDataset's shards may be."""
    with open(archive, "rb") as raw:
        # Browsers unpack a .tar.gz on the way and keep its name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        headers: Any = _Headers(file)
        tar: Any = tarfile.TarFile(fileobj=headers)
        zero_blocks = 0
        while zero_blocks <= _MOST_ZERO_BLOCKS:
            if info := tar.next():
                tar.members.clear()  # It would keep every header.
                if info.size < 0 or tar.offset < info.offset_data:
                    break
                zero_blocks = 0
                if not info.isdir():
                    yield Member(info.name, partial(_read_from_tar, file, info, max_bytes))
            elif headers.last == _ZERO_BLOCK:
                zero_blocks += 1
                tar.offset += tarfile.BLOCKSIZE
            elif zero_blocks and not headers.last:
                return
            else:
                break
        raise tarfile.ReadError(f"there is no header at byte {tar.offset}")


def _read_from_tar(file: IO[bytes] | gzip.GzipFile, info: tarfile.TarInfo, max_bytes: int) -> bytes | Unreadable:
    if not info.isreg() or info.issparse():
        remedy = "make the archive with tar --dereference --hard-dereference, and without --sparse"
        return _refusal("bad_request", f"this member is a link or another special file; {remedy}")
    if refusal := _size_refusal(info.size, max_bytes):
        return refusal
    file.seek(info.offset_data)
    if len(data := file.read(info.size)) < info.size:
        raise tarfile.ReadError(f"it ends inside {info.name}")
    return data


def _zip_members(archive: str, max_bytes: int) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as file:
        for info in file.infolist():
            name = info.filename.replace("\\", "/")  # As PowerShell writes them.
            if not info.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without saying so.
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith("/"):
                yield Member(name, partial(_read_from_zip, file, info, max_bytes))


def _read_from_zip(file: zipfile.ZipFile, info: zipfile.ZipInfo, max_bytes: int) -> bytes | Unreadable:
    """Read one member. Each is stored apart from the others, so a damaged one fails alone."""
    if stat.S_ISLNK(info.external_attr >> 16):
        return _refusal("bad_request", "this member is a link; make the archive without zip's --symlinks")
    if info.flag_bits & _ENCRYPTED_FLAG:
        return _refusal("bad_request", "this member is encrypted; unpack the archive, or make it without a password")
    # zipfile bounds the output of no other method, so a false size could exhaust the memory.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return _refusal("bad_request", "this member is compressed with another method than Deflate; unpack the archive")
    if refusal := _size_refusal(info.file_size, max_bytes):
        return refusal
    try:
        with file.open(info) as member:
            return member.read(info.file_size)
    except (OSError, *_DAMAGE) as error:
        return _refusal("damaged_image", f"this member is damaged ({error}); copy the archive again")
