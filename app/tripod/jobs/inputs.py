"""The images that a job reads: files, folders, archives, globs, lists of paths and standard input."""

import asyncio
import glob
import logging
import os
import re
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tripod.errors import RequestError, UserError
from tripod.images import files
from tripod.inference.request import Unreadable
from tripod.inference.stream import Image
from tripod.jobs.archives import images_of, is_archive
from tripod.jobs.name_list import NameList
from tripod.jobs.shards import Shard
from tripod.text import printable

log = logging.getLogger(__name__)

NO_IMAGE = (
    "there is no image to read; name files, or a folder or an archive that holds some, or use --from-list. "
    "For a folder of videos, add --every SECONDS"
)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MOST_IN_RANGES = 1_000_000


class Input(NamedTuple):
    """One image of a job, with the name that its results get."""

    name: str
    image: Image


def named_files(
    arguments: Iterable[str] | None, from_list: str | None = None, *, with_videos: bool = False
) -> NameList:
    """Expand folders, globs and ranges, and add the paths in the file `from_list`.

    The name `-` stands for standard input. An archive stays one name, since its members are found as it is read.
    A folder's videos count only `with_videos`.
    """
    names = NameList()
    for argument in arguments or ():
        if os.path.isfile(argument):
            names.append(argument)
            continue
        own = NameList()
        for name in filter(own.add, _expanded(argument, with_videos)):
            names.append(name)
    if from_list == "-" and "-" in names:
        raise UserError("standard input cannot hold both an image and the list; give one of them as a file")
    for name in files.listed(from_list) if from_list else ():
        names.append(name)
    if not len(names):
        raise UserError(NO_IMAGE)
    odd = (name for name in names if name != name.encode(errors="replace").decode())
    if first := next(odd, None):
        log.warning(
            "%d file names are not UTF-8, such as %s. Such a byte is written as \\xNN, and in JSON as \\udcNN",
            1 + sum(1 for _ in odd),
            printable(first),
        )
    return names


def _expanded(argument: str, with_videos: bool) -> Iterator[str]:
    """Yield the files that an argument stands for. A name that matches nothing stays, to be reported as missing."""
    for pattern in [argument] if os.path.exists(argument) else _numbered(argument):
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True)) or [pattern]
        for path in paths:
            yield from _in_folder(path, with_videos) if os.path.isdir(path) else [path]


def _numbered(argument: str, most: int = _MOST_IN_RANGES) -> Iterator[str]:
    """Expand ranges such as `train-{000..146}.tar`, by which WebDataset names its shards."""
    if not (found := _RANGE.search(argument)):
        yield argument
        return
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= most:
        raise UserError(f"{argument} names no file or over {_MOST_IN_RANGES}; give a range such as {{000..146}}")
    for number in numbers:
        filled = f"{argument[: found.start()]}{number:0{len(found[1])}}{argument[found.end() :]}"
        yield from _numbered(filled, most // len(numbers))


def _in_folder(folder: str, with_videos: bool) -> Iterator[str]:
    """Yield a folder's images or, if it has none, its archives. Beside images, an archive is often a copy of them."""

    def is_wanted(path: str) -> bool:
        name = os.path.basename(path)
        is_wanted_video = with_videos and files.has_video_name(name)
        return is_wanted_video or files.is_image(path) or (is_archive(name) and not name.startswith("."))

    archives, has_images = NameList(), False
    for path in files.walk(Path(folder), is_wanted):
        if is_archive(path):
            archives.append(path)
        else:
            has_images = True
            yield path
    if not has_images:
        yield from archives
    elif len(archives):
        first = next(iter(archives))
        log.info("Passing over %d archives beside the images, such as %s; name one to read it", len(archives), first)


class Inputs:
    """The images of one shard of a job: the named files, and the members of the named archives.

    `total` is their number, or None if there are archives, which are not read ahead to count them. While they are read,
    `count` says how many were met, and `is_empty` whether no shard has had any.
    """

    def __init__(self, names: Iterable[str], shard: Shard, *, is_unique: bool, with_videos: bool = False) -> None:
        self._with_videos = with_videos
        self.files, self.archives, self.shard = NameList(), NameList(), shard
        self._in_order = NameList()
        self.count, self.is_empty = 0, True
        for name in names:
            kind = self.archives if is_archive(name) else self.files
            if kind is self.files and not shard.holds(name):
                self.is_empty = False
            elif kind.add(name) or not is_unique:
                self._in_order.append(name)
        self.total = None if len(self.archives) else len(self._in_order)

    async def read(self, is_done: Callable[[str], bool], max_bytes: int) -> AsyncGenerator[Input]:
        """Yield the images that are not done yet, in order. A file is given as its path, and a member as its bytes."""

        def is_wanted(name: str) -> bool:
            self.count += 1
            return not is_done(name)

        for name in self._in_order:
            with closing(self._of(name, is_wanted, max_bytes)) as images:
                for each in images:
                    if each:
                        yield each
                    else:  # Passing over a long stretch must not hold up the images that are under way.
                        await asyncio.sleep(0)

    def _of(self, name: str, is_wanted: Callable[[str], bool], max_bytes: int) -> Generator[Input | None]:
        """Yield the images that one name stands for, and None for each file that is passed over."""
        if not is_archive(name):
            self.is_empty = False
            yield Input(name, sys.stdin.buffer.read() if name == "-" else Path(name)) if is_wanted(name) else None
            return
        try:
            for member in images_of(name, max_bytes, with_videos=self._with_videos):
                self.is_empty &= member is None
                if member and self.shard.holds(member.name) and is_wanted(member.name):
                    try:
                        image = member.read()
                    except RequestError:
                        self.count -= 1  # The archive's failure takes its place.
                        raise
                    yield Input(member.name, image)
                else:
                    yield None
        except RequestError as error:
            # Every shard reports a damaged archive, since each may have lost images to it.
            self.is_empty = False
            yield Input(name, Unreadable(error)) if is_wanted(name) else None
