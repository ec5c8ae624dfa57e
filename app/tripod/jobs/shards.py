"""Divides a job's images among several runs, which need not know of each other."""

import hashlib
import posixpath
import re
from dataclasses import dataclass
from typing import Self

from tripod.errors import UserError
from tripod.jobs.cells import inert


@dataclass(frozen=True, slots=True)
class Shard:
    """One of `count` parts of any set of names. The default is the whole."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or int(found[1]) >= int(found[2]):
            raise UserError(f"--shard is {text[:40]}; give I/N with I from 0 to N-1, such as 0/4 for the first of four")
        return cls(int(found[1]), int(found[2]))

    def holds(self, name: str) -> bool:
        """Say whether an image belongs to this part. A name gives the same answer as a file of results writes it.

        Runs are resumed by later releases, so this rule must not change.
        """
        if self.count == 1:
            return True
        digest = hashlib.sha256(inert(posixpath.normpath(name)).encode()).digest()
        return int.from_bytes(digest[:8]) % self.count == self.index

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


WHOLE = Shard()
