"""Finds an executable that the device accepts: within its memory, its limits and its watchdog."""

from dataclasses import dataclass, replace

import numpy as np

from tripod_backends.budget import size_text
from tripod_backends.errors import OutOfMemory, UnsupportedModel, brief
from tripod_backends.graph.halving import halved
from tripod_backends.graph.ir import Array
from tripod_backends.graph.lowering import Program, UnsupportedNodes, lower_file
from tripod_backends.model import ImageInput, Model
from tripod_backends.opencl.executable import Executable, Refused
from tripod_backends.opencl.persistent import PersistentExecutable
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy, Schedule, schedule

# Display drivers reset a GPU after a launch of about two seconds.
LONGEST_LAUNCH_SECONDS = 0.25
_WATCHDOG_RUNS = 3
_MOST_UNFLUSHED = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Compiled:
    """An executable and its schedule. `refusals` lists what the driver would not run, and a slower launch replaced."""

    executable: Executable | PersistentExecutable
    schedule: Schedule
    refusals: list[str]


def lower_model(model: Model) -> Program:
    if model.onnx_path is None:
        raise UnsupportedModel(f"{model.name} has no ONNX form, which OpenCL needs; use --device cpu or cuda")
    try:
        program = lower_file(model)
    except UnsupportedNodes as error:
        raise UnsupportedModel(
            f"OpenCL cannot run these nodes of {model.name}: {error}. "
            "Use another device or engine, or add --fallback cpu"
        ) from error
    return halved(program) if model.precision == "fp16" else program


def compile_program(
    runtime: Runtime, name: str, program: Program, policy: Policy, *, max_items: int, image: ImageInput | None = None
) -> Compiled:
    """Builds, allocates and warms a program.

    When memory is short it first lowers the batch size, then gives up speed, and only then refuses the model.
    """
    refusals: list[str] = []
    while True:
        try:
            planned, items = _fitted(runtime, name, program, policy, max_items, image)
        except OutOfMemory:
            if policy.frugal:
                raise
            policy = replace(policy, frugal=True)
            continue
        if planned.persistent:
            try:
                whole = _persistent(runtime, name, program, planned, items, image)
                return Compiled(executable=whole, schedule=planned, refusals=refusals)
            except (Refused, OutOfMemory) as error:
                policy = replace(policy, persistent=False)
                refusals.append(brief(error, 200))
                continue
        try:
            executable, max_items = _start(runtime, name, program, planned, items, image)
        except Refused as refusal:
            choice = next(c for c, own in zip(planned.choices, planned.launches, strict=True) if own is refusal.launch)
            smaller = policy.after_refusal(refusal.launch, choice.variant if choice else None)
            if smaller is None:
                raise UnsupportedModel(
                    f"{runtime.budget.device_id} refused {name} even at the smallest launch ({refusal}); "
                    "update the driver, or use another device"
                ) from refusal
            policy = smaller
            refusals.append(brief(refusal, 200))
        except OutOfMemory:  # The driver has less than the budget does.
            if items == 1 and policy.frugal:
                raise
            policy, max_items = replace(policy, frugal=policy.frugal or items == 1), max(1, items // 2)
        else:
            if max_items == items:
                return Compiled(executable=executable, schedule=planned, refusals=refusals)
            executable.close()


def _fitted(
    runtime: Runtime, name: str, program: Program, policy: Policy, wanted: int, image: ImageInput | None
) -> tuple[Schedule, int]:
    """Returns the schedule for the largest batch that fits, and that batch size.

    It takes a loop, since tiles depend on the batch, and memory on the tiles.
    """
    most_bytes, budget = policy.traits.buffer_bytes, runtime.budget
    while True:
        planned = schedule(program, policy, image, wanted)
        for launch in planned.launches:
            if (size_bytes := max(storage.size_bytes for storage in launch.storages)) > most_bytes:
                raise OutOfMemory(
                    f"layer {launch.layer} of {name} (kernel {launch.kernel}) needs a buffer of "
                    f"{size_text(size_bytes)} but the largest on {budget.device_id} is {size_text(most_bytes)}; "
                    "use another device"
                )
        items = wanted
        while items and (planned.size_bytes(items) > budget.free_bytes or planned.slot_bytes(items)[0] > most_bytes):
            items -= 1
        if items == wanted:
            return planned, items
        if wanted == 1:
            raise budget.refusal(name, planned.size_bytes(1))
        wanted = max(1, items)


def _persistent(
    runtime: Runtime, name: str, program: Program, planned: Schedule, items: int, image: ImageInput | None
) -> PersistentExecutable:
    executable = PersistentExecutable(runtime, name, planned, items)
    try:
        # PoCL finishes compiling at the first launch, and each team's memory has to be touched once.
        teams = min(items, planned.lanes)
        executable.run(sample_for(program, image, teams), teams)
    except BaseException:
        executable.close()
        raise
    return executable


def _start(
    runtime: Runtime, name: str, program: Program, planned: Schedule, items: int, image: ImageInput | None
) -> tuple[Executable, int]:
    """Returns a warmed executable, and the number of items that keeps its launches short."""
    try:
        return _warmed(runtime, name, program, planned, items, image)
    except Refused as refusal:
        if items == 1 or not refusal.lacks_resources:
            raise
        # A driver that allocates late says this of a full card too. If so, the same launches run in less memory.
        _warmed(runtime, name, program, planned, 1, image)[0].close()
        raise OutOfMemory(f"the driver ran out of memory at {refusal}; free some on the device") from refusal


def _warmed(
    runtime: Runtime, name: str, program: Program, planned: Schedule, items: int, image: ImageInput | None
) -> tuple[Executable, int]:
    executable, one = Executable(runtime, name, planned, items), sample_for(program, image, 1)
    try:
        for index, plan in enumerate(planned.plans):
            executable.warm(one, 1, index, plan.launches)
        if not runtime.traits.is_cpu:
            # Whatever else the card does can only lengthen a launch, so the shortest run is the truest.
            runs = [executable.profile(one, 1) for _ in range(_WATCHDOG_RUNS)]
            longest_seconds = max(1e-9, *map(min, zip(*runs, strict=True)))
            within = max(1, int(LONGEST_LAUNCH_SECONDS / longest_seconds))
            if within < items:
                return executable, within
            executable.flush_every = min(_MOST_UNFLUSHED, within // items)
        if items > 1:
            # PoCL compiles once for small ranges and again for large ones, so both ends are warmed.
            for index, plan in enumerate(planned.plans):
                if (most := min(items, plan.most_items)) > 1:
                    executable.warm(sample_for(program, image, most), most, index, plan.launches)
    except BaseException:
        executable.close()
        raise
    return executable, items


def sample_for(program: Program, image: ImageInput | None, items: int) -> Array:
    if image:
        return image.sample(items * program.input.shape[0])
    return np.random.default_rng(0).standard_normal(items * program.input.size, np.float32)
