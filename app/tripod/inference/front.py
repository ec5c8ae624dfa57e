"""A front without HTTP: it admits a request, has its images decoded, and gets their results from the devices."""

import asyncio
import itertools
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from tripod.config import Settings
from tripod.errors import RequestError
from tripod.images.jpeg import device_frame
from tripod.inference import traces
from tripod.inference.admission import Admission, Ticket
from tripod.inference.decoders import pool_for
from tripod.inference.heads import Head, Heads
from tripod.inference.keys import Keyring
from tripod.inference.leases import Lease, Leases
from tripod.inference.link import Job
from tripod.inference.metrics import Metrics
from tripod.inference.other_sizes import OtherSizes
from tripod.inference.output_options import OutputOptions
from tripod.inference.prediction_log import PredictionLog
from tripod.inference.request import Answer, ImageFile, Pixels, Request, Result, Tensor, Unreadable, Upload
from tripod.inference.router import Router
from tripod.loop import together
from tripod.processes.arena import Arena, Slot
from tripod.processes.counters import SharedCounters
from tripod.processes.frames import Data
from tripod.supervisor.fronts import MetricsSnapshot, SupervisorHandle
from tripod.supervisor.routes import Routes, ServedModel
from tripod.worker.messages import Form

_SEND_FEWER = "send fewer images"


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontContext:
    """A front's index among the server's fronts, and the memory that it shares with other processes."""

    index: int = 0
    fronts: int = 1
    counters: SharedCounters = field(default_factory=SharedCounters)
    arena_file: int | None = None


class Front:
    """Takes the requests that this process accepts through admission, decoding and the devices, to their results."""

    def __init__(self, settings: Settings, supervisor: SupervisorHandle, context: FrontContext) -> None:
        self.settings, self.supervisor = settings, supervisor
        self.metrics = Metrics()
        self.admission = Admission(settings.max_queue, settings.max_queue_bytes, context.counters)
        files = [] if context.arena_file is None else [context.arena_file]
        self.decoders = pool_for(settings, context.index, context.fronts, context.counters, files)
        self.heads = Heads(supervisor)
        self.other_sizes = OtherSizes(settings.decode_memory)
        self.routes = Routes()
        # Whatever puts this front on a network gives it the keys, and the log if one is asked for.
        self.keys = Keyring(is_required=settings.needs_key)
        self.prediction_log: PredictionLog | None = None
        self._arena = Arena(context.arena_file, settings.max_queue_bytes // context.fronts)
        self._router = Router(self.metrics)
        self._numbers = itertools.count()
        self._leases = Leases(supervisor)
        self._can_decode = False

    async def start(self) -> None:
        """Start the decoders. Raises `UserError` if they cannot start; call `stop` even then."""
        await self.decoders.start()
        self._can_decode = True

    async def stop(self) -> None:
        self._leases.stop()
        await self.decoders.stop()
        await self.other_sizes.stop()
        await self._router.stop()

    @property
    def arena_file(self) -> int | None:
        return self._arena.descriptor

    def attach(self, worker: int, channel: socket.socket) -> None:
        self._router.attach(worker, channel)

    def publish(self, routes: Routes) -> None:
        self.routes = routes
        self._router.publish(routes)
        self._leases.publish(routes)

    async def catch_up(self, retired: str | None) -> None:
        await self._leases.until_free(retired)

    async def used_at(self) -> dict[str, float]:
        return self._leases.used_at()

    async def metrics_snapshot(self) -> MetricsSnapshot:
        return self.metrics.metrics_snapshot(self.decoders.restarts, self._router.waiting())

    @property
    def is_ready(self) -> bool:
        routes = self.routes
        if not (self._can_decode and routes.started and routes.models) or routes.draining:
            return False
        defaults = (model.default for model in routes.models.values())
        if self.settings.ready == "primary":
            return all(each.on_primary for each in defaults)
        return (all if self.settings.ready == "all" else any)(each.answers for each in defaults)

    def loaded(self, name: str | None, version: str | None = None) -> ServedModel | None:
        """Return the model, or None if it is not in memory. Without a lease, it may be unloaded at the next `await`."""
        key = self.routes.version(name, version).key
        return self.routes.by_key[key] if key else None

    def pinned(self) -> ServedModel:
        """Return the only model of a `Service` that was created with one entry. That model stays loaded."""
        model = self.loaded(None)
        assert model is not None
        return model

    async def described(self, name: str | None, version: str | None = None) -> ServedModel:
        """Return a model for its metadata, importing it if need be but not loading it on a device."""
        route = self.routes.version(name, version)
        if route.key:
            return self.routes.by_key[route.key]
        async with self.deadline(f"{route.name} is still being imported; ask again"):
            return await self.supervisor.describe(route.name, version)

    def holding(
        self, name: str | None, version: str | None, ticket: Ticket
    ) -> AbstractAsyncContextManager[ServedModel]:
        """Hold a lease on a model, loading it on demand first. That wait counts towards the request's deadline."""
        route = self.routes.version(name, version)
        if route.key:
            return self.using(self.routes.by_key[route.key])
        return self._loading(route.name, version, ticket)

    @asynccontextmanager
    async def _loading(self, name: str, version: str | None, ticket: Ticket) -> AsyncIterator[ServedModel]:
        async with self.deadline(f"{name} had to be loaded first; try again"):
            with self.admission.waiting_for_a_load(ticket.size_bytes), traces.stage("load"):
                model = await self._leases.wait((name, version))
            try:
                yield model
            finally:
                self._release(model.key)

    def using(self, model: ServedModel) -> Lease:
        return Lease(model, self._leases.take, self._release)

    def _release(self, key: str) -> None:
        if self._leases.release(key):
            asyncio.get_running_loop().call_soon(self._arena.trim)

    @asynccontextmanager
    async def deadline(self, remedy: str = _SEND_FEWER) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.settings.request_timeout):
                yield
        except TimeoutError:
            raise self._too_late(remedy) from None

    def _too_late(self, remedy: str) -> RequestError:
        detail = f"no answer within {self.settings.request_timeout:g} s; {remedy}, or raise --request-timeout"
        return RequestError("deadline_exceeded", detail)

    async def head(self, model: ServedModel, options: OutputOptions, ticket: Ticket, *, raw: bool = False) -> Head:
        """Return the head for a request. If it has new words, wait within the deadline for them to be encoded."""
        if head := self.heads.known(model, options, raw=raw):
            return head
        async with self.deadline("its words are new, and those read so far are kept; ask again"):
            with self.admission.waiting_for_a_load(ticket.size_bytes), traces.stage("encode words"):
                return await self.heads.learn(model, options, raw=raw)

    async def classify(self, request: Request, ticket: Ticket | None = None) -> list[Result]:
        """Return one result for each image and region.

        The model must be leased or pinned. Cancelling the call drops the images that have not run yet.
        """
        model = request.model
        if ticket:
            ticket.admit(request.held_bytes)
        if request.output == "embedding":
            request = replace(request, pin=self.routes.by_key[model.key].embedders(request.pin))
        if error := self.routes.by_key[model.key].unavailable(request.pin):
            raise error
        on_device = self.settings.decode != "cpu" and not request.regions
        on_device = on_device and self._router.takes_jpegs(model, request.pin)
        try:  # This is `deadline` written out, since every request comes this way and generators are slow.
            async with asyncio.timeout(self.settings.request_timeout):
                results = await self._run(request, request.images, on_device=on_device)
                if on_device and (places := [place for place, each in enumerate(results) if each is None]):
                    again = await self._run(request, [request.images[place] for place in places], on_device=False)
                    for place, result in zip(places, again, strict=True):
                        results[place] = result
        except TimeoutError:
            raise self._too_late(_SEND_FEWER) from None
        if answers := [each for each in results if isinstance(each, Answer)]:
            self.metrics.computed(model.name, model.version, answers)
        if finish := request.finish:
            results = [replace(r, outcome=finish(r.outcome)) if isinstance(r, Answer) else r for r in results]
        return cast(list[Result], results)

    async def _run(
        self, request: Request, images: Sequence[Upload | Tensor | Pixels], *, on_device: bool
    ) -> list[Result | None]:
        """Decode and run `images`. The result is None for a JPEG that a device handed back undecoded."""
        loop, number, parts = asyncio.get_running_loop(), next(self._numbers), len(request.regions) or 1
        futures: list[asyncio.Future[Result | None]] = [loop.create_future() for _ in range(len(images) * parts)]
        waiting = enumerate(images)
        with_more_frames: set[int] = set()

        async def feed() -> None:
            for place, image in waiting:
                try:
                    form, inputs = await self._inputs(
                        request, image, partial(with_more_frames.add, place), on_device=on_device
                    )
                except RequestError as error:
                    # Without its frames, which hold the body.
                    form, inputs = "pixels", [RequestError(error.code, error.detail)] * parts
                for future, data in zip(futures[place * parts : (place + 1) * parts], inputs, strict=True):
                    if isinstance(data, RequestError):
                        future.set_result(data)
                        continue
                    own = next(self._numbers)
                    self._router.submit(
                        Job(number=own, request_number=number, request=request, form=form, data=data, future=future)
                    )

        try:
            # A request has no more images at the decoders than there are decoders, so others get turns.
            feeders = min(len(images), self.decoders.size)
            await (together(*(feed() for _ in range(feeders))) if feeders > 1 else feed())
            results = [await future for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            self._router.abandon(number)
            raise
        for index, each in enumerate(results if with_more_frames else ()):
            if isinstance(each, Answer) and index // parts in with_more_frames:
                results[index] = replace(each, is_first_frame=True)
        return results

    async def _inputs(
        self, request: Request, image: Upload | Tensor | Pixels, on_more_frames: Callable[[], None], *, on_device: bool
    ) -> tuple[Form, Sequence[Slot | Data | RequestError]]:
        if isinstance(image, Unreadable):
            raise RequestError(image.error.code, image.error.detail)
        if not isinstance(image, ImageFile):
            return "tensor" if isinstance(image, Tensor) else "pixels", [image.data]
        if on_device and device_frame(image.data, self.settings.max_pixels):
            return "jpeg", [image.data]
        framing, started = request.model.prepared.framing, time.monotonic()
        with traces.stage("decode"):
            if request.regions:
                found: Sequence[Slot | Data | RequestError] = await self.decoders.regions(
                    image.data, framing, request.regions, on_more_frames
                )
            else:
                slot = self._arena.take(framing.size_bytes)
                pixels = await self.decoders.decode(image.data, framing, slot, on_more_frames)
                found = [slot if slot and not pixels else pixels]
        self.metrics.decode.observe(time.monotonic() - started)
        return "pixels", found
