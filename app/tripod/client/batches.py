"""Reads the images that a client was given, and groups them into the batches that it sends as one request each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tripod.errors import RequestError
from tripod.images.reading import read_file
from tripod.inference.methods import Source

# The server has its own limit, which is usually far lower. This one only keeps a wrong path from filling the memory.
_MOST_FILE_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class File:
    """One image's bytes, or the reason why it has none. `path` is where it was read from."""

    content: bytes | RequestError
    path: Path | None = None

    @classmethod
    def read(cls, source: Source) -> "File":
        return cls(read_file(source, _MOST_FILE_BYTES), source) if isinstance(source, Path) else cls(source)

    @property
    def size_bytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 0


@dataclass(slots=True, kw_only=True)
class BatchLimits:
    """What one request may hold. A file over `size_bytes` is sent alone. A server's refusal lowers the limits."""

    images: int
    size_bytes: int = 4 << 20

    def has_room(self, batch: Sequence[File], file: File) -> bool:
        return not batch or (len(batch) < self.images and size_of(batch) + file.size_bytes <= self.size_bytes)


def size_of(files: Iterable[File]) -> int:
    return sum(file.size_bytes for file in files)


def batched(files: Iterable[File], limits: BatchLimits) -> Iterator[list[File]]:
    """Yield the files in order, in batches within the `limits` as they are when each batch is filled."""
    batch: list[File] = []
    for file in files:
        if not limits.has_room(batch, file):
            yield batch
            batch = []
        batch.append(file)
    if batch:
        yield batch
