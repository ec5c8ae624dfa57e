"""Classifies images inside a Python program, with no server."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self, TypeVar

from tripod.api import reports
from tripod.config import load_settings
from tripod.errors import RequestError, UserError
from tripod.inference.heads import caveats
from tripod.inference.methods import ImageMethods, Results, Source
from tripod.inference.output_options import OutputOptions
from tripod.inference.request import Unreadable
from tripod.inference.service import Service
from tripod.inference.stream import chunks_of, head_for
from tripod.supervisor.catalogue import only_entry

log = logging.getLogger(__name__)

T = TypeVar("T")
_CLOSED = "this Classifier is closed; make a new one"


class Classifier(ImageMethods[Results]):
    """Runs one model on Tripod's workers and decoders. `settings` mirror the flags. Threads may share one."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        checked = load_settings({**settings, "model": None if model is None else [os.fspath(model)]})
        self._service = Service(checked, [only_entry(checked)])
        self._most_regions = checked.max_images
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

    def _ask(self, images: Iterable[Source], options: OutputOptions, device: str | None) -> Results:
        front = self._service.front
        sources = [Unreadable(each) if isinstance(each, RequestError) else each for each in images]

        async def work() -> Results:
            model = front.pinned()
            head, pin = await head_for(front, model, options), model.pin(device)
            for warning in caveats(model, options):
                log.warning("%s", warning)
            found: Results = []
            place = 0
            async with aclosing(chunks_of(front, model, sources, head, options, pin)) as chunks:
                async for chunk in chunks:
                    name = str(sources[place]) if isinstance(sources[place], Path) else None
                    found += map(dict, reports.results(name, chunk, head.labels))
                    for warning in chunk.warnings:
                        log.warning("%s %s", name or f"image {place + 1}", warning)
                    place += chunk.is_last
            return found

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
