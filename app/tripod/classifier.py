"""Classifying from Python, with no server."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, Self, TypeVar

from tripod.api import reports
from tripod.config import load_settings
from tripod.devices.catalogue import only_entry
from tripod.errors import UserError
from tripod.inference.service import Service
from tripod.inference.stream import classify_all

T = TypeVar("T")
Image = str | os.PathLike[str] | bytes
_CLOSED = "this Classifier is closed; make a new one"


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
        self, images: Image | Iterable[Image], top_k: int = 5, device: str | None = None
    ) -> list[dict[str, Any]]:
        """Takes paths or the bytes of image files. Returns one result for each, as `POST /v1/classify` gives them."""
        if top_k < 0:
            raise UserError("top_k is negative; give a whole number, or 0 for every score")
        given = [images] if isinstance(images, str | bytes | os.PathLike) else list(images)
        sources = [image if isinstance(image, bytes) else Path(image) for image in given]

        async def work() -> list[dict[str, Any]]:
            front = self._service.front
            model = front.pinned()
            results = [each async for each in classify_all(front, model, sources, top_k, model.pin(device))]
            labels = model.prepared.labels
            return [
                dict(reports.result(None if isinstance(source, bytes) else str(source), result, labels))
                for source, result in zip(sources, results, strict=True)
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
