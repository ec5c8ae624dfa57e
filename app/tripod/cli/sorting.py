"""Puts images into a folder for each label. Nothing is moved or overwritten."""

import filecmp
import itertools
import os
import re
import shutil
from collections import Counter
from pathlib import Path

from tripod.errors import UserError

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]+|[. ]+$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))', re.I)
_MOST_BYTES = 120


def folder_name(label: str) -> str:
    """One name that every system allows."""
    return _UNSAFE.sub("_", label.encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")) or "_"


class Sorter:
    """Placing an image that is there already does nothing, so a run may be repeated."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.counts: Counter[str] = Counter()

    def place(self, image: Path, label: str) -> None:
        folder = self.root / folder_name(label)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if folder.resolve().parent != self.root:
                raise UserError(f"{folder} is a link that leads out of {self.root}; remove it, or sort elsewhere")
            self.counts[self._place(image.resolve(), folder, Path(image.name))] += 1
        except OSError as error:
            raise UserError(
                f"cannot put {image} into {folder}: {error.strerror}; mend that, and carry on with -o and --resume"
            ) from error

    def _place(self, image: Path, folder: Path, name: Path) -> str:
        numbered = (f"{name.stem}-{number}{name.suffix}" for number in itertools.count(2))
        for target in (folder / each for each in itertools.chain([str(name)], numbered)):
            if not os.path.lexists(target):
                break
            if target.is_file() and (target.samefile(image) or filecmp.cmp(target, image, shallow=False)):
                return "there already"
        try:
            os.link(image, target)
        except FileExistsError:
            return self._place(image, folder, name)
        except OSError:  # It is on another disk, or on one without links.
            (partial := folder / ".tripod-partial").unlink(missing_ok=True)
            shutil.copy2(image, partial)
            partial.rename(target)
            return "copied"
        return "linked"
