"""Turns a program into launches and a memory plan. Needs no device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tripod_backends.errors import Unavailable
from tripod_backends.graph.lowering import Program
from tripod_backends.graph.memory import MemoryPlan, plan_memory
from tripod_backends.graph.steps import Step
from tripod_backends.graph.views import Storage
from tripod_backends.model import ImageInput
from tripod_backends.opencl.launch import Launch, Traits, ceil_div
from tripod_backends.opencl.products import product_launches
from tripod_backends.opencl.simple import normalise_launch, simple_launch
from tripod_backends.opencl.variants import Family, Tile, Variant, VectorTile, is_product, signature, variants_for

SMALLEST_TILE = VectorTile(1, 1, 1)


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
    """`tuned` maps a layer's signature to the name of its fastest variant. `frugal` puts memory before speed."""

    traits: Traits
    family: Family
    winograd: bool = True
    frugal: bool = False
    refused: frozenset[Tile] = frozenset()
    tuned: Mapping[str, str] = field(default_factory=dict)

    def choose(self, step: Step) -> Variant:
        allowed = [
            variant
            for variant in variants_for(step, self.traits, self.family)
            if variant.tile not in self.refused
            and (self.winograd or not variant.winograd)
            and not (self.frugal and variant.spends_memory)
        ]
        return next((variant for variant in allowed if str(variant) == self.tuned.get(signature(step))), allowed[0])

    def after_refusal(self, launch: Launch, variant: Variant | None) -> Self | None:
        """The next smaller thing to try; None when there is nothing smaller."""
        if variant and launch.file == "winograd":
            return replace(self, winograd=False)
        if variant and variant.tile != SMALLEST_TILE:
            return replace(self, refused=self.refused | {variant.tile})
        if launch.group_size > 1:
            return replace(self, traits=replace(self.traits, work_items=launch.group_size // 2), refused=frozenset())
        return None


@dataclass(frozen=True, slots=True)
class Choice:
    signature: str
    variant: Variant


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """`choices` holds, for each launch, the choice that it is part of, if there was one to make."""

    launches: Sequence[Launch]
    choices: Sequence[Choice | None]
    entries: Sequence[tuple[Storage, int]]
    plan: MemoryPlan


def schedule(program: Program, policy: Policy, image: ImageInput | None = None) -> Schedule:
    """With `image`, the first entry takes uint8 pixels and the second a ready tensor."""
    launches: list[Launch] = []
    choices: list[Choice | None] = []
    entries = [(program.input.storage, 0)]
    if image:
        pixels = Storage(ceil_div(program.input.size, 4))
        launches, choices = [normalise_launch(image, pixels, program.input, policy.traits)], [None]
        entries = [(pixels, 0), (program.input.storage, 1)]
    for step in program.steps:
        variant = policy.choose(step) if is_product(step) else None
        made = product_launches(step, variant, policy.traits) if variant else [simple_launch(step, policy.traits)]
        launches += made
        choices += [Choice(signature(step), variant) if variant else None] * len(made)
    touched = [[entries[0][0]], *(launch.storages for launch in launches), [program.output.storage]]
    return Schedule(launches=launches, choices=choices, entries=entries, plan=plan_memory(touched))
