"""Loads, replaces and unloads models while the server runs."""

import asyncio

from tripod.errors import RequestError, UserError
from tripod.serving import catalogue
from tripod.serving.served import ServedModel
from tripod.serving.service import Service, failure


class ModelControl:
    """A client gives a name only. It is looked up among what the operator served, and is never used as a path."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = asyncio.Lock()

    def available(self) -> dict[str, catalogue.Entry]:
        try:
            return catalogue.entries(self._service.settings)
        except UserError as error:
            raise RequestError("load_failed", str(error)) from error

    def _check(self) -> None:
        if not self._service.settings.allow_model_control:
            raise RequestError("forbidden", "model control is off; start the server with --allow-model-control")
        if not self._service.started:
            self._service.model(None)

    async def load(self, name: str) -> ServedModel:
        self._check()
        service = self._service
        async with self._lock:
            entries = self.available()
            if name not in entries:
                raise RequestError(
                    "model_not_found", f"the served folder has no {name!r}; it has: {', '.join(entries)}"
                )
            old = service.models.get(name)
            kept = ". The old model is still serving" if old else ""
            try:
                new = await service.prepare(entries[name])
            except UserError as error:
                raise RequestError("load_failed", f"{error}{kept}") from error
            await service.fleet.add(new)
            if not new.ready or (old and old.on_primary and not new.on_primary):
                detail = failure(new)
                await service.fleet.remove(new)
                raise RequestError("load_failed", detail + kept)
            service.models[name] = new
            if old:
                await self._retire(old)
            return new

    async def unload(self, name: str) -> None:
        self._check()
        async with self._lock:
            await self._retire(self._service.models.pop(self._service.model(name).name))

    async def _retire(self, model: ServedModel) -> None:
        await model.idle.wait()
        await self._service.fleet.remove(model)
