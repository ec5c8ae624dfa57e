"""Keeps the embeddings of examples between runs of `teach`, by each file's content, the backbone and its recipe."""

import hashlib
import logging
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tripod.config import Settings
from tripod.errors import RequestError
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import ImageFile
from tripod.inference.service import Service
from tripod.inference.stream import Image, classify_all, head_for, read_image
from tripod.models.prepare import Prepared
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import Entry
from tripod_backends.toolkit import cache_folder

log = logging.getLogger(__name__)

# Raise this whenever the same image and recipe would give another vector, or the file's layout changes.
_FORMAT = 1
_MOST_VECTORS = 20_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedded:
    """The `vectors` of the images that could be read, a row for each of `names`. `cached` of them were known."""

    names: Sequence[str]
    vectors: np.ndarray
    devices: Sequence[str]
    cached: int


class VectorCache:
    """The vectors of one backbone and recipe, each with the device that computed it, by the SHA-256 of its file.

    They are one file, which is replaced whole, and which `tripod cache` counts and prunes with the backbone.
    """

    def __init__(self, entry: Entry, backbone: Prepared) -> None:
        assert backbone.model.onnx_path is not None
        # Below fp32, and where a card decodes JPEGs, the vectors depend on the device.
        is_portable = entry.precision == "fp32" and entry.decode != "device"
        how = None if is_portable else (entry.precision, entry.decode, entry.engine, entry.selection)
        recipe = _FORMAT, version("tripod-server"), backbone.framing, backbone.model.input, backbone.embedding, how
        name = f"{backbone.model.onnx_path.parent.name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
        self._path = cache_folder() / "vectors" / name / "vectors.npz"
        self.known: dict[bytes, tuple[np.ndarray, str]] = {}
        try:
            with self._path.open("rb") as file, np.load(file) as saved:
                rows = zip(saved["vectors"], saved["devices"].tolist(), strict=True)
                self.known = dict(zip(map(bytes, saved["digests"]), rows, strict=True))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, EOFError, KeyError, NotImplementedError, zipfile.BadZipFile):
            log.warning("The cached vectors in %s are damaged, and will be computed again", self._path)

    def use(self, digest: bytes) -> bool:
        """Return whether a file's vector is known, and if so, make it the last to be dropped."""
        if found := self.known.pop(digest, None):
            self.known[digest] = found
        return found is not None

    def save(self) -> None:
        """Write the most recently used vectors. A cache that cannot be written only costs a warning."""
        digests = [*self.known][-_MOST_VECTORS:]
        vectors, devices = zip(*(self.known[each] for each in digests), strict=True)
        keys = np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                np.savez(new := Path(folder, self._path.name), digests=keys, vectors=np.stack(vectors), devices=devices)
                new.replace(self._path)
        except OSError as error:
            log.warning(
                "Cannot keep the examples' vectors in %s (%s), so they will be computed again next time; "
                "set TRIPOD_CACHE_DIR to a writable folder with room",
                self._path.parent,
                error.strerror,
            )


async def embed_examples(settings: Settings, entry: Entry, backbone: Prepared, names: Sequence[str]) -> Embedded:
    """Return the images' vectors, loading the backbone only if some are new. An image that fails is logged."""
    cache, digests = VectorCache(entry, backbone), {}
    with progress_bar("Reading", len(names)) as advance:
        for done, name in enumerate(names if cache.known else (), 1):
            file = read_image(Path(name), settings.max_body)
            if isinstance(file, ImageFile) and cache.use(digest := hashlib.sha256(file.data).digest()):
                digests[name] = digest
            advance(done, len(names))
    cached = len(digests)
    if new := [name for name in names if name not in digests]:
        try:
            await _embed(settings, entry, new, cache, digests)
        finally:  # An interrupted run keeps its work.
            if len(digests) > cached:
                cache.save()
    found = {name: cache.known[digests[name]] for name in names if name in digests}
    return Embedded(
        names=[*found],
        vectors=np.array([vector for vector, _ in found.values()], np.float32),
        devices=sorted({device for _, device in found.values()}),
        cached=cached,
    )


async def _embed(
    settings: Settings, entry: Entry, names: Sequence[str], cache: VectorCache, digests: dict[str, bytes]
) -> None:
    """Add each image's vector to `cache`, and its digest to `digests`."""
    sent: dict[str, bytes] = {}

    def files() -> Iterator[Image]:
        for name in names:
            # The digest is of the very bytes that are embedded, in case the file is changing.
            if isinstance(file := read_image(Path(name), settings.max_body), ImageFile):
                sent[name] = hashlib.sha256(file.data).digest()
            yield file.data if isinstance(file, ImageFile) else file

    async with Service(settings, [entry]) as front:
        model, done = front.pinned(), 0
        head = await head_for(front, model, OutputOptions(embed=True))
        with progress_bar("Embedding", len(names)) as advance:
            async for (result,) in classify_all(front, model, files(), head):
                name = names[done]
                if isinstance(result, RequestError):
                    log.warning("Passing over %s: %s", name, result)
                elif isinstance(result.outcome, bytes):
                    digests[name] = sent[name]
                    cache.known[sent[name]] = np.frombuffer(result.outcome, "<f4"), result.device
                advance(done := done + 1, len(names))
