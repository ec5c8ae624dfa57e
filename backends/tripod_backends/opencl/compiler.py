"""Finds an executable that the device accepts: within its memory, its limits and its watchdog."""

from dataclasses import dataclass, replace

import numpy as np

from tripod_backends.budget import size_text
from tripod_backends.errors import OutOfMemory, UnsupportedModel
from tripod_backends.graph.ir import Array
from tripod_backends.graph.lowering import Program, UnsupportedNodes, lower_file
from tripod_backends.model import ImageInput, Model
from tripod_backends.opencl.executable import Executable, Refused
from tripod_backends.opencl.runtime import Runtime
from tripod_backends.opencl.schedule import Policy, Schedule, schedule

# Display drivers reset a GPU after a launch of about two seconds.
LONGEST_LAUNCH_SECONDS = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class Compiled:
    executable: Executable
    schedule: Schedule


def lower_model(model: Model) -> Program:
    if model.onnx_path is None:
        raise UnsupportedModel(f"{model.name} has no ONNX form, which OpenCL needs; use --device cpu or cuda")
    try:
        return lower_file(model)
    except UnsupportedNodes as error:
        raise UnsupportedModel(
            f"OpenCL cannot run these nodes of {model.name}: {error}. Use another device, or add --fallback cpu"
        ) from error


def compile_program(
    runtime: Runtime, name: str, program: Program, policy: Policy, *, max_items: int, image: ImageInput | None = None
) -> Compiled:
    """Builds, allocates and warms. Under pressure it gives up batch size, then speed, and only then the model."""
    while True:
        planned = schedule(program, policy, image)
        try:
            items = max_items = _items_that_fit(runtime, name, planned, policy, max_items)
        except OutOfMemory:
            if not _spends_memory(planned):
                raise
            policy = replace(policy, frugal=True)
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
        except OutOfMemory:  # The driver has less than the budget does.
            if items == 1 and not _spends_memory(planned):
                raise
            policy, max_items = replace(policy, frugal=policy.frugal or items == 1), max(1, items // 2)
        else:
            if max_items == items:
                return Compiled(executable=executable, schedule=planned)
            executable.close()


def _spends_memory(planned: Schedule) -> bool:
    return any(choice and choice.variant.spends_memory for choice in planned.choices)


def _items_that_fit(runtime: Runtime, name: str, planned: Schedule, policy: Policy, wanted: int) -> int:
    plan, most_bytes = planned.plan, policy.traits.buffer_bytes
    for launch in planned.launches:
        if (size_bytes := 4 * max(storage.size for storage in launch.storages)) > most_bytes:
            raise OutOfMemory(
                f"layer {launch.layer} of {name} (kernel {launch.kernel}) needs a buffer of {size_text(size_bytes)} "
                f"but the largest on {runtime.budget.device_id} is {size_text(most_bytes)}; use another device"
            )
    wanted = min(wanted, most_bytes // (4 * max(plan.slot_sizes)))
    return runtime.budget.largest_batch(
        name, fixed_bytes=plan.constant_bytes, bytes_per_image=plan.bytes_per_item, wanted=wanted
    )


def _start(
    runtime: Runtime, name: str, program: Program, planned: Schedule, items: int, image: ImageInput | None
) -> tuple[Executable, int]:
    """A warmed executable, and the number of items that keeps its launches short."""
    launches = planned.launches
    executable = Executable(
        runtime, name, launches, planned.plan, entries=planned.entries, output=program.output.storage, max_items=items
    )
    try:
        executable.time_each(sample_for(program, image, 1), 1, launches)
        if not runtime.traits.is_cpu and items > 1:
            longest_seconds = max(executable.time_each(sample_for(program, image, 1), 1, launches))
            if longest_seconds * items > LONGEST_LAUNCH_SECONDS:
                return executable, max(1, int(LONGEST_LAUNCH_SECONDS / longest_seconds))
        if items > 1:
            # PoCL compiles once for small ranges and again for large ones, so both ends are warmed.
            executable.time_each(sample_for(program, image, items), items, launches)
    except BaseException:
        executable.close()
        raise
    return executable, items


def sample_for(program: Program, image: ImageInput | None, items: int) -> Array:
    if image:
        return image.sample(items * program.input.shape[0])
    return np.random.default_rng(0).standard_normal(items * program.input.size, np.float32)
