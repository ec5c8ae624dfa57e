"""Lets tensors whose lives do not overlap share a buffer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tripod_backends.graph.views import Storage


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """Assigns each tensor to a slot.

    Slots are separate buffers, so no sub-buffer alignment applies and no buffer is larger than one tensor.
    """

    constants: Sequence[Storage]
    slot_bytes: Sequence[int]
    slot_of: Mapping[Storage, int]


def plan_memory(touched: Sequence[Iterable[Storage]]) -> MemoryPlan:
    """Plans which tensors share a slot.

    `touched` lists, in order of time, the storage that each launch or transfer reads or writes.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for time, storages in enumerate(touched):
        for storage in storages:
            lives[storage] = lives.get(storage, (time,))[0], time
    slots: list[list[Storage]] = []
    # Largest first, so that a slot's first tenant decides its size.
    for storage in sorted((storage for storage in lives if not storage.fill), key=lambda each: -each.size_bytes):
        first, last = lives[storage]
        free = (slot for slot in slots if all(lives[other][1] < first or last < lives[other][0] for other in slot))
        if (slot := next(free, None)) is None:
            slots.append([storage])
        else:
            slot.append(storage)
    return MemoryPlan(
        constants=[storage for storage in lives if storage.fill],
        slot_bytes=[slot[0].size_bytes for slot in slots],
        slot_of={storage: index for index, slot in enumerate(slots) for storage in slot},
    )
