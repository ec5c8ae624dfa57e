"""Puts images into a folder for each label. Nothing is moved or overwritten, even if several runs share the folders."""

import hashlib
import itertools
import logging
import os
import re
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tripod.errors import UserError
from tripod.models.cache import digest

log = logging.getLogger(__name__)

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]+|[. ]+$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))', re.I)
_MOST_BYTES = 120
_NUMBER = re.compile(r"-\d+$")
_PARTIAL = ".tripod-partial"
_MOST_WARNINGS = 20


def folder_name(label: str) -> str:
    """Turn a label into a folder name that every operating system allows."""
    return _UNSAFE.sub("_", label.encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")) or "_"


class _SortedFiles:
    """Finds the copies of an image among the sorted files, under its own name or that name with a number.

    A file is read only if an image has its name and its size, and then only once.
    """

    def __init__(self) -> None:
        self._by_name: defaultdict[str, list[Path]] = defaultdict(list)
        self._by_size: defaultdict[tuple[str, int], list[Path]] = defaultdict(list)
        self._by_content: defaultdict[tuple[str, str], list[Path]] = defaultdict(list)
        self._known: set[Path] = set()

    def add(self, file: Path) -> bool:
        """Record a sorted file. Returns True if it was not known before."""
        if file in self._known:
            return False
        self._known.add(file)
        for name in {file.name, _NUMBER.sub("", file.stem) + file.suffix}:
            self._by_name[name].append(file)
        return True

    def copies_of(self, image: Path) -> list[Path]:
        name, size_bytes = image.name, image.stat().st_size
        for file in self._by_name.pop(name, ()):
            with suppress(OSError):  # A file that has gone, or cannot be read, is no copy.
                self._by_size[name, file.stat().st_size].append(file)
        if (name, size_bytes) not in self._by_size:
            return []
        while alike := self._by_size[name, size_bytes]:
            with suppress(OSError):
                self._by_content[name, digest(file := alike.pop())].append(file)
        return self._by_content.get((name, digest(image)), [])


class Sorter:
    """Links or copies images into a folder for each label, below `root`.

    Placing an image that is there already does nothing, so a run may be repeated. `counts` says how many images were
    linked, copied or there already, and `in_other_folders` how many are also under another label.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.counts: Counter[str] = Counter()
        self.in_other_folders = 0
        self._files = _SortedFiles()
        self._partials: defaultdict[str, list[Path]] = defaultdict(list)
        self._free_names: dict[Path, Iterator[Path]] = {}
        for file in self.root.glob("*/*"):
            if file.name.startswith(_PARTIAL):
                self._partials[file.stem].append(file)
            else:
                self._files.add(file)

    def place(self, image: Path, *labels: str) -> None:
        """Put an image into the folder of each label. An image with regions may have several labels."""
        folders = [self.root / name for name in dict.fromkeys(map(folder_name, labels))]
        try:
            others = sorted(str(copy) for copy in self._files.copies_of(image) if copy.parent not in folders)
            for folder in folders:
                self.counts[self._place(image, folder)] += 1
            for partial in self._partials.pop(_partial_stem(image), ()):  # A run was killed while it copied this image.
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot put {image} into {self.root}: {error.strerror}; mend that, and carry on with -o and --resume"
            ) from error
        self.in_other_folders += bool(others)
        if others and self.in_other_folders <= _MOST_WARNINGS:
            names = ", ".join(folder.name for folder in folders)
            log.warning("%s now belongs in %s, but an earlier run left it as %s too", image, names, ", ".join(others))

    def _place(self, image: Path, folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.resolve().parent != self.root:
            raise UserError(f"{folder} is a link that leads out of {self.root}; remove it, or sort elsewhere")
        own = folder / image.name
        names = self._free_names.setdefault(own, _numbered(own))
        while not (os.path.lexists(own) and any(copy.parent == folder for copy in self._files.copies_of(image))):
            # A name that is taken but not known is another run's work, and may hold this same image.
            while not self._files.add(target := next(names)):
                pass
            with suppress(FileExistsError):
                return _link_or_copy(image, target)
        return "there already"


def _numbered(file: Path) -> Iterator[Path]:
    yield file
    yield from (file.with_name(f"{file.stem}-{number}{file.suffix}") for number in itertools.count(2))


def _partial_stem(image: Path) -> str:
    return f"{_PARTIAL}-{hashlib.sha256(os.fsencode(image.absolute())).hexdigest()[:16]}"


def _link_or_copy(image: Path, target: Path) -> str:
    """Hard-link an image as `target`, or else copy it, and return which was done.

    Raises `FileExistsError` if `target` exists. A half-finished copy never appears under that name.
    """
    if _linked(image.resolve(), target):
        return "linked"
    partial = target.with_name(f"{_partial_stem(image)}.{uuid.uuid4().hex}")
    try:
        shutil.copy2(image, partial)
        if not _linked(partial, target):
            target.touch(exist_ok=False)  # Renaming alone would overwrite what another run has just put there.
            partial.replace(target)
    except FileNotFoundError:
        if not target.exists():  # Otherwise another run has placed this image, and tidied up after both.
            raise
        raise FileExistsError from None
    finally:
        partial.unlink(missing_ok=True)
    return "copied"


def _linked(file: Path, target: Path) -> bool:
    try:
        os.link(file, target)
    except FileExistsError:
        raise
    except OSError:  # The file is on another disk, or on one without links.
        return False
    return True
