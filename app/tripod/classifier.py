"""Classifying from Python, with no server."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL.Image import Image as Picture

from tripod.api import reports
from tripod.config import load_settings
from tripod.errors import RequestError, UserError
from tripod.images.frames import as_file
from tripod.inference.heads import caveats
from tripod.inference.output_options import OutputOptions, classes_from, regions_from, score_from
from tripod.inference.request import Unreadable
from tripod.inference.service import Service
from tripod.inference.stream import classify_all, head_for
from tripod.supervisor.catalogue import only_entry

log = logging.getLogger(__name__)

T = TypeVar("T")
Image = str | os.PathLike[str] | bytes | Picture | np.ndarray
"""A path, the bytes of a file, one of Pillow's images, or uint8 pixels in RGB order."""
Regions = str | Iterable[float] | Iterable[str | Iterable[float]]
"""X, Y, W and H, or several of those."""
_CLOSED = "this Classifier is closed; make a new one"


def _listed(images: Any) -> list[Any]:
    """Tells one image from several. An array of numbers holds pixels, and any other array or Series holds images."""
    if isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Picture) or hasattr(images, "read"):
        return [images]
    if not hasattr(images, "__array__"):
        return list(images) if isinstance(images, Iterable) else [images]
    array = np.asarray(images)
    if array.dtype.kind not in "OUST" and array.shape != (0,):
        return [array] if array.ndim < 4 else list(array)
    if array.ndim > 1 and array.size != len(array):
        raise UserError(f"the images are a table of {list(array.shape)}; give only the column that holds them")
    return list(array.ravel())


def _source(image: Any) -> bytes | Path | Unreadable:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    try:
        if isinstance(image, Picture) or hasattr(image, "__array__"):
            return as_file(image if isinstance(image, Picture) else np.asarray(image))
    except RequestError as error:
        return Unreadable(error)
    detail = f"{image!r:.60} is no image; give a path, the bytes of a file, one of Pillow's images, or uint8 pixels"
    return Unreadable(RequestError("not_an_image", detail))


class Classifier:
    """One model on Tripod's workers and decoders. `settings` mirror the flags. Threads may share it."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        checked = load_settings({**settings, "model": None if model is None else [os.fspath(model)]})
        self._service = Service(checked, [only_entry(checked)])
        self._loop = asyncio.new_event_loop()  # Two of uvloop's cannot start processes at the same time.
        self._lock, self._closed = threading.Lock(), False
        self._calls: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tripod", daemon=True)
        self._thread.start()
        try:
            self._wait(self._service.start())
        except BaseException:
            self.close()
            raise

    def classify(
        self,
        images: Image | Iterable[Image],
        top_k: int = 5,
        device: str | None = None,
        *,
        classes: str | Iterable[str] | None = None,
        min_score: float | None = None,
        region: Regions | None = None,
    ) -> list[dict[str, Any]]:
        """One result for each image and region, as `POST /v1/classify` gives them."""
        if top_k < 0:
            raise UserError("top_k is negative; give a whole number, or 0 for every score")
        options = OutputOptions(top_k=top_k, classes=classes_from(classes), min_score=score_from(min_score))
        return self._ask(images, options, device, region)

    def embed(
        self, images: Image | Iterable[Image], device: str | None = None, *, region: Regions | None = None
    ) -> list[dict[str, Any]]:
        """One result for each image and region, as `POST /v1/embed` gives them."""
        return self._ask(images, OutputOptions(embed=True), device, region)

    def _ask(
        self, images: Image | Iterable[Image], options: OutputOptions, device: str | None, region: Regions | None
    ) -> list[dict[str, Any]]:
        front = self._service.front
        options = replace(options, regions=regions_from(region, front.settings.max_images))
        sources = [*map(_source, _listed(images))]

        async def work() -> list[dict[str, Any]]:
            model = front.pinned()
            head, pin = await head_for(front, model, options), model.pin(device)
            found = [each async for each in classify_all(front, model, sources, head, pin, options.regions)]
            for warning in caveats(model, options):
                log.warning("%s", warning)
            return [
                result
                for source, results in zip(sources, found, strict=True)
                for result in reports.parts(
                    str(source) if isinstance(source, Path) else None, results, head.labels, options
                )
            ]

        return self._wait(work())

    def close(self) -> None:
        """Ends the worker processes. Calls that other threads are waiting in raise `UserError`."""
        with self._lock:
            was_closed, self._closed = self._closed, True
            for future in self._calls:
                future.cancel()
        if not was_closed:
            asyncio.run_coroutine_threadsafe(self._service.stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._closed:
                work.close()
                raise UserError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._calls.add(future)
        try:
            return future.result()
        except CancelledError:
            raise UserError(_CLOSED) from None
        finally:
            with self._lock:
                future.cancel()
                self._calls.remove(future)
