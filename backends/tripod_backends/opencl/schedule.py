"""Turns a program into launches and a memory plan. Needs no device."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tripod_backends.errors import Unavailable
from tripod_backends.graph.lowering import Program
from tripod_backends.graph.memory import MemoryPlan, plan_memory
from tripod_backends.graph.steps import Step
from tripod_backends.graph.views import Storage
from tripod_backends.model import ImageInput
from tripod_backends.opencl.bottlenecks import bottleneck_launch, bottlenecks
from tripod_backends.opencl.launch import Family, Launch, Traits, ceil_div
from tripod_backends.opencl.products import Held, product_launches
from tripod_backends.opencl.simple import normalise_launch, simple_launch
from tripod_backends.opencl.variants import LAST_RESORTS, Tile, Variant, is_product, signature, variants_for

IN_FLIGHT = 2
# On a CPU, each core's part of a tensor should stay near it until the next layer has read it.
_TENSOR_BYTES_FOR_A_CORE = 2 << 20
_LANES = 2
# With fewer launches, little time is lost between them, and kernels that are built apart serve other models too.
_FEWEST_PERSISTENT_LAUNCHES = 16
_BUFFER_ALIGNMENT_BYTES = 128


def family_for(traits: Traits) -> Family:
    match os.environ.get("TRIPOD_OPENCL_KERNELS", "").lower():
        case "vector":
            return "vector"
        case "tiled":
            return "tiled"
        case "" | "auto":
            return "vector" if traits.is_cpu else "tiled"
        case other:
            raise Unavailable(f"TRIPOD_OPENCL_KERNELS is {other!r}; set it to auto, vector or tiled")


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """The choices that shape a schedule.

    `tuned` maps a layer's `key` to the name of its fastest variant. `frugal` puts memory before speed. With
    `persistent`, a CPU runs a network as one launch where it can.
    """

    traits: Traits
    family: Family
    winograd: bool = True
    fuses: bool = True
    frugal: bool = False
    persistent: bool = False
    refused: frozenset[Tile] = frozenset()
    tuned: Mapping[str, str] = field(default_factory=dict)

    def batches(self, max_items: int) -> list[int]:
        """Returns the batch sizes that get a plan.

        One image needs small tiles to fill a GPU, and a full batch large ones.
        """
        return sorted({1, max_items}) if self.family == "tiled" else [max_items]

    def key(self, step: Step, batch: int) -> str:
        return signature(step) + " in a batch" * (self.family == "tiled" and batch > 1)

    def allowed(self, step: Step, batch: int) -> list[Variant]:
        return [
            variant
            for variant in variants_for(step, self.traits, self.family, batch)
            if variant.tile not in self.refused
            and (self.winograd or not variant.winograd)
            and not (self.frugal and variant.spends_memory)
        ]

    def choose(self, step: Step, batch: int) -> Variant:
        allowed, winner = self.allowed(step, batch), self.tuned.get(self.key(step, batch))
        return next((variant for variant in allowed if str(variant) == winner), allowed[0])

    def after_refusal(self, launch: Launch, variant: Variant | None) -> Self | None:
        """Returns the next more modest policy after the driver refused a launch, or None if there is none."""
        if launch.defines.get("DOT") or launch.defines.get("HALF_ARITHMETIC"):
            return replace(self, traits=replace(self.traits, dot="", half_arithmetic=False))
        if launch.file == "bottleneck":
            return replace(self, fuses=False)
        if variant and launch.file == "winograd":
            return replace(self, winograd=False)
        if variant and launch.flops and variant.tile not in LAST_RESORTS:
            return replace(self, refused=self.refused | {variant.tile})
        if launch.group_size > 1:
            return replace(self, traits=replace(self.traits, work_items=launch.group_size // 2), refused=frozenset())
        return replace(self, frugal=True) if variant and variant.spends_memory else None


@dataclass(frozen=True, slots=True)
class Choice:
    key: str
    variant: Variant


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The launches for batches of up to `most_items`.

    `choices` holds the choice that each launch is part of, if any.
    """

    most_items: int
    launches: Sequence[Launch]
    choices: Sequence[Choice | None]
    memory: MemoryPlan


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """Plans, the smallest first, that share their weights and buffers.

    `entries` are where data may be uploaded, each with the index of the launch that reads it first. With `queued`, a
    batch is uploaded while the one before it runs. With several `lanes`, a batch runs in pieces of the plan's size, and
    each lane has a queue and slots of its own, so a CPU's threads have one to work on while the other ends a launch.
    A `persistent` schedule is one launch, in which each lane is a team of threads that takes one item at a time.
    """

    plans: Sequence[Plan]
    entries: Sequence[tuple[Storage, int]]
    output: Storage
    queued: bool
    lanes: int = 1
    persistent: bool = False

    @property
    def launches(self) -> list[Launch]:
        return [launch for plan in self.plans for launch in plan.launches]

    @property
    def choices(self) -> list[Choice | None]:
        return [choice for plan in self.plans for choice in plan.choices]

    @property
    def constants(self) -> list[Storage]:
        return list(dict.fromkeys(storage for plan in self.plans for storage in plan.memory.constants))

    def slot_bytes(self, items: int) -> list[int]:
        """Returns the size of each slot of one lane."""
        sizes = ([size * min(items, plan.most_items) for size in plan.memory.slot_bytes] for plan in self.plans)
        return [max(each) for each in itertools.zip_longest(*sizes, fillvalue=0)]

    def queue_bytes(self, items: int) -> list[int]:
        """Returns the size of the buffer where a batch waits, and then that of the scores of each batch in flight."""
        waiting = max(storage.size_bytes for storage, _ in self.entries)
        in_flight = IN_FLIGHT if self.queued else 1
        return (
            [items * waiting, *[items * self.output.size_bytes] * in_flight] if self.queued or self.persistent else []
        )

    def size_bytes(self, items: int) -> int:
        lanes = min(self.lanes, items)
        slots = self.slot_bytes(ceil_div(items, lanes)) * lanes
        return sum([*(each.size_bytes for each in self.constants), *slots, *self.queue_bytes(items)])


def schedule(program: Program, policy: Policy, image: ImageInput | None = None, max_items: int = 1) -> Schedule:
    """Returns a program's schedule. With `image`, its first entry takes uint8 pixels and its second a ready tensor."""
    entries, first = [(program.input.storage, 0)], []
    if image:
        pixels = Storage(program.input.size, element="int8")
        entries = [(pixels, 0), (program.input.storage, 1)]
        first = [normalise_launch(image, pixels, program.input, policy.traits)]
    simple = {s: [simple_launch(s, policy.traits, policy.family)] for s in program.steps if not is_product(s)}
    on_cpu = policy.family == "vector" and policy.traits.is_cpu
    if on_cpu and policy.fuses:
        for block in bottlenecks(program, policy.traits):
            simple |= {step: [] for step in block.steps} | {block.steps[-1]: [bottleneck_launch(block, policy.traits)]}
    held: dict[Step, Held] = defaultdict(dict)

    def plan(batch: int) -> Plan:
        launches: list[Launch] = [*first]
        choices: list[Choice | None] = [None] * len(first)
        for step in program.steps:
            variant = None if step in simple else policy.choose(step, batch)
            made = product_launches(step, variant, policy.traits, held[step]) if variant else simple[step]
            launches += made
            choices += [Choice(policy.key(step, batch), variant) if variant else None] * len(made)
        touched = [[entries[0][0]], *(launch.storages for launch in launches), [program.output.storage]]
        # The tiles for one image also serve the few batch sizes that are far nearer to one than to the largest.
        most_items = max_items if batch == max_items else max(1, math.isqrt(max_items) // 2)
        return Plan(most_items=most_items, launches=launches, choices=choices, memory=plan_memory(touched))

    plans, lanes = [plan(batch) for batch in policy.batches(max_items)], 1
    persistent = on_cpu and policy.persistent and not policy.frugal and _suits_one_launch(plans[0], policy.traits)
    if persistent:
        plans, lanes = [replace(plans[0], most_items=1)], policy.traits.compute_units
    elif on_cpu and max_items > 1:
        cached = _TENSOR_BYTES_FOR_A_CORE * policy.traits.compute_units // plans[0].memory.slot_bytes[0]
        lanes = min(_LANES, policy.traits.compute_units)
        plans = [replace(plans[0], most_items=max(1, min(cached, ceil_div(max_items, lanes))))]
    return Schedule(
        plans=plans,
        lanes=lanes,
        persistent=persistent,
        entries=entries,
        output=program.output.storage,
        queued=not policy.traits.is_cpu and not policy.frugal,
    )


def padded_bytes(size_bytes: int) -> int:
    """Returns the bytes that a tensor takes in a buffer which it shares with others."""
    return ceil_div(size_bytes, _BUFFER_ALIGNMENT_BYTES) * _BUFFER_ALIGNMENT_BYTES


def _suits_one_launch(plan: Plan, traits: Traits) -> bool:
    """Returns whether a plan can run as one launch.

    Its weights have to fit one buffer, and all the teams' scratch memory another.
    """
    weights = sum(padded_bytes(each.size_bytes) for each in plan.memory.constants)
    scratch = traits.compute_units * sum(map(padded_bytes, plan.memory.slot_bytes))
    return len(plan.launches) >= _FEWEST_PERSISTENT_LAUNCHES and max(weights, scratch) <= traits.buffer_bytes
