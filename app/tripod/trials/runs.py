"""Opens a device outside a server, to try a model on it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from tripod.config import Settings
from tripod.errors import UserError
from tripod.models.prepare import Prepared
from tripod.processes.channel import ChildLost
from tripod.processes.frames import Bug
from tripod.processes.parent import Target
from tripod.supervisor import plan
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.inventory import Inventory, discover
from tripod.worker.client import DeviceClient
from tripod.worker.messages import Loaded, LoadRequest, Outcome
from tripod_backends import BackendError, Device, Limits, Model, RestartRequired

if TYPE_CHECKING:
    from tripod.trials.laboratory import Laboratory

R = TypeVar("R")

_LABORATORY: "Target[Laboratory]" = Target("tripod.trials.laboratory:Laboratory")
_SECONDS = 1800
_KEY = "trial"


class Failed(UserError):
    """A trial failed because of its device or its model. Other trials can go on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """A model that was loaded for a trial, and the device memory that it took."""

    loaded: Loaded
    used_bytes: int


class LaboratoryClient(DeviceClient["Laboratory"]):
    """Sends calls to a `Laboratory`, the worker process that times and tests models."""

    async def seconds_per_image(self, images: int, seconds: float, key: str = _KEY) -> float:
        return await self.call(lambda worker: worker.seconds_per_image(key, images, seconds), thread=_KEY)

    async def best(self, key: str, images: list[bytes]) -> list[Outcome]:
        """Return the best class and its score for each image's pixels."""
        return await self.call(lambda worker: worker.best(key, images), thread=_KEY)

    async def prove(self, *, seconds: float | None = None) -> None:
        await self.call(lambda worker: worker.prove(), thread=_KEY, seconds=seconds)


def chosen_devices(settings: Settings, inventory: Inventory) -> list[Device]:
    """Return the devices that the settings name, or every device under `auto`."""
    if settings.device == ("auto",):
        return list(inventory.devices)
    return list(plan.choose(plan.Selection(devices=settings.device, fallback=()), inventory).primary)


def limits_for(device: Device, settings: Settings, inventory: Inventory) -> Limits:
    route = plan.Choice(primary=(device,), fallback=(), auto=False)
    return plan.limits([route], settings.memory_limit, inventory).get(device.id, Limits())


@asynccontextmanager
async def laboratory(device: Device, limits: Limits) -> AsyncIterator[LaboratoryClient]:
    """Open a device in a new `Laboratory` process. Errors of the device or the process are raised as `Failed`."""
    if device.problem:
        raise Failed(device.problem)
    child = await LaboratoryClient.start(_LABORATORY)
    try:
        await child.open(device, limits, seconds=_SECONDS)
        yield child
    except BackendError as error:
        raise Failed(str(error)) from error
    except (ChildLost, Bug) as error:
        raise Failed(f"its worker failed ({error}); update the driver, or use another device") from error
    finally:
        await child.aclose()


async def load(
    child: LaboratoryClient,
    prepared: Prepared,
    precision: str,
    max_batch: int,
    key: str = _KEY,
    *,
    autotune: bool = False,
) -> Trial:
    """Load a model in a worker. With `autotune`, it ends up on the engine that a server would move it to."""
    load_request = LoadRequest(
        model=replace(prepared.model, precision=precision, max_batch=max_batch),
        activation=prepared.activation,
        label_offset=prepared.label_offset,
        longest_seconds=_SECONDS,
        fp32_if_lacking=False,
        autotune="manual" if autotune else "off",
        scores=prepared.metadata.outputs,
        features=prepared.metadata.feature_count,
    )
    before = await child.status()
    found = await child.load(key, load_request, seconds=_SECONDS)
    if autotune:
        found = await child.settle(key, seconds=_SECONDS)
    after = await child.status()
    return Trial(loaded=found, used_bytes=after.memory.used_bytes - before.memory.used_bytes)


@asynccontextmanager
async def loaded(
    device: Device, limits: Limits, prepared: Prepared, precision: str, max_batch: int, *, autotune: bool = False
) -> AsyncIterator[tuple[LaboratoryClient, Trial]]:
    """Yield a `Laboratory` with the model loaded, starting a new process whenever the load asks for one."""
    while True:
        async with laboratory(device, limits) as child:
            try:
                trial = await load(child, prepared, precision, max_batch, autotune=autotune)
            except RestartRequired as error:
                prepared = replace(prepared, model=replace(prepared.model, memo=error.memo))
            else:
                yield child, trial
                return


async def on_opencl(settings: Settings, method: Callable[["Laboratory", Model], R]) -> AsyncIterator[tuple[Device, R]]:
    """Yield each chosen OpenCL device, with what a call to its `Laboratory` returns for the model there."""
    entry, inventory = only_entry(settings), await discover()
    devices = _opencl_devices(settings, inventory)
    model = replace((await entry.prepare()).model, max_batch=entry.max_batch or 1)
    for device in devices:
        async with laboratory(device, limits_for(device, settings, inventory)) as child:
            found = await child.call(lambda worker: method(worker, model), thread=_KEY)
        yield device, found


def _opencl_devices(settings: Settings, inventory: Inventory) -> list[Device]:
    selection = plan.Selection(devices=("opencl",) if settings.device == ("auto",) else settings.device, fallback=())
    devices = plan.choose(selection, inventory).primary
    if others := [device.id for device in devices if device.backend != "opencl"]:
        raise UserError(f"this works on Tripod's own OpenCL kernels, and not on {others[0]}; use --device opencl")
    return list(devices)
