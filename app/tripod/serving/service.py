"""Tripod without HTTP: the models, the devices and the decoders, started and stopped together."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from tripod.config import ModelTable, Settings
from tripod.errors import RequestError, UserError
from tripod.serving import catalogue
from tripod.serving.admission import Admission
from tripod.serving.decoders import pool_for
from tripod.serving.fleet import Fleet
from tripod.serving.jobs import Answer, Job, Pin, Turns
from tripod.serving.metrics import Metrics
from tripod.serving.served import ServedModel

log = logging.getLogger(__name__)

Result = Answer | RequestError


class Service:
    def __init__(self, settings: Settings, entries: Sequence[catalogue.Entry] = ()) -> None:
        """With `entries`, only those are served, and unwanted devices are not even listed."""
        self.settings = settings
        self._entries = entries
        self.metrics = Metrics()
        self.fleet = Fleet(settings, self.metrics)
        self.admission = Admission(settings.max_queue, settings.max_queue_bytes)
        self.decoders = pool_for(settings)
        self.models: dict[str, ServedModel] = {}
        self.started = False
        self.draining = False

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Raises `UserError`. Call `stop` in either case."""
        settings = self.settings
        entries = self._entries or list(catalogue.entries(settings).values())
        wishes = [entry.wish for entry in entries]
        if settings.allow_model_control:
            wishes += [catalogue.wish_of(table, settings) for table in (ModelTable(), *settings.tables.values())]
        models: list[ServedModel] = []

        async def prepare_all() -> None:
            for entry in entries:
                models.append(await self.prepare(entry))

        async def place_all() -> None:
            await _together(self.fleet.open(dict.fromkeys(wishes), list_all=not self._entries), prepare_all())
            self.models = {model.name: model for model in models}
            await self.fleet.start(models)

        await _together(place_all(), self.decoders.start())
        failures = [failure(model) for model in models if not model.ready]
        if models and len(failures) == len(models):
            raise UserError(". ".join(failures))
        for text in failures:
            log.error("%s", text)
        self.started = True

    async def prepare(self, entry: catalogue.Entry) -> ServedModel:
        prepared = await entry.prepare()
        for note in prepared.notes:
            log.warning("%s: %s", entry.name, note)
        return ServedModel(entry, prepared)

    async def stop(self) -> None:
        self.draining = True
        await asyncio.gather(self.fleet.stop(), self.decoders.stop())

    def model(self, name: str | None) -> ServedModel:
        if not self.started:
            raise RequestError("no_device", "the server is still loading; wait until /health/ready answers 200")
        if name in self.models:
            return self.models[name]
        names = ", ".join(self.models) or "none"
        if name or not self.models:
            raise RequestError("model_not_found", f"no model is called {name!r}; those served are: {names}")
        if len(self.models) > 1:
            raise RequestError("bad_request", f"several models are served; add ?model= with one of {names}")
        return next(iter(self.models.values()))

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        seconds = self.settings.request_timeout
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise RequestError(
                "deadline_exceeded", f"no answer within {seconds:g} s; send fewer images, or raise --request-timeout"
            ) from None

    async def classify(
        self,
        model: ServedModel,
        images: Sequence[bytes | RequestError],
        top_k: int,
        pin: Pin = None,
        *,
        ready: bool = False,
    ) -> list[Result]:
        """One result for each image file, or each `ready` tensor. Cancelling it drops the work that is left."""
        if error := model.hopeless(pin):
            raise error
        loop = asyncio.get_running_loop()
        futures: list[asyncio.Future[Result]] = [loop.create_future() for _ in images]
        waiting, turns = zip(images, futures, strict=True), Turns()

        async def feed() -> None:
            for data, future in waiting:
                try:
                    if isinstance(data, RequestError):
                        raise data
                    pixels: bytes | memoryview = data
                    if not ready:
                        started = time.monotonic()
                        pixels = await self.decoders.decode(data, model.prepared.framing)
                        self.metrics.decode.observe(time.monotonic() - started)
                except RequestError as error:
                    # Without its frames, which hold the body.
                    future.set_result(RequestError(error.code, error.detail))
                else:
                    model.submit(Job(data=pixels, ready=ready, top_k=top_k, pin=pin, future=future, turns=turns))

        try:
            with model.in_use():
                async with self.deadline():
                    # A request has no more images at the decoders than there are decoders, so others get turns.
                    feeders = min(len(images), self.decoders.size)
                    await (_together(*(feed() for _ in range(feeders))) if feeders > 1 else feed())
                    return [await future for future in futures]
        finally:
            for future in futures:
                future.cancel()


def failure(model: ServedModel) -> str:
    troubles = [placement.trouble for placement in model.placements if not placement.ready]
    return f"{model.name} cannot run on {'; nor on '.join(troubles)}"


async def _together(*steps: Coroutine[Any, Any, None]) -> None:
    """The first failure stops the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(step)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
