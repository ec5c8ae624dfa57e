"""Making room on a full device, with no processes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tripod.supervisor.devices.state import Assignment, DeviceState
from tripod.supervisor.models.eviction import BUSY, Evict, Resize, Use, Wait, growth, next_step
from tripod.worker.messages import Status
from tripod_backends import Limits, Memory
from tripod_backends.load_state import LoadState


def model(weights=100, batch=1, **changes):
    """Each image of a batch costs 10."""
    prepared = SimpleNamespace(model=SimpleNamespace(weight_bytes=weights, activation_bytes_per_image=10))
    values = {"fallback": False, "max_batch": batch, "wanted_batch": 16, "memo": LoadState(), "phase": "ready"}
    return Assignment(deployment=SimpleNamespace(prepared=prepared), **values | changes)


def device(free=0, **models):
    used = sum(
        each.deployment.prepared.model.weight_bytes + 10 * each.max_batch
        for each in models.values()
        if each.phase == "ready"
    )
    status = Status(memory=Memory(limit_bytes=used + free, used_bytes=used, enforced=True), sensors={})
    return DeviceState(device=None, limits=Limits(), batch_seconds=1, phase="ready", status=status, assignments=models)


def refused(short, weights=20):
    return model(weights, phase="failed", short_bytes=short)


IDLE = {"a": Use(used_at=1), "b": Use(used_at=2)}


@pytest.mark.parametrize(
    ("short", "step"),
    [(20, Resize("b", 8)), (120, Resize("b", 4)), (180, Resize("b", 1)), (181, Evict("a")), (999, None)],
)
def test_batches_shrink_only_if_that_can_be_enough_and_nothing_moves_in_vain(short, step):
    assert next_step(device(a=model(batch=4), b=model(batch=16), new=refused(short)), "new", IDLE, 9) == step


@pytest.mark.parametrize(
    ("a", "b", "replaces", "step"),
    [
        (Use(used_at=3), Use(used_at=2), None, Evict("b")),
        (Use(used_at=1, pinned=True), Use(used_at=2), None, Evict("b")),
        (Use(used_at=BUSY), Use(used_at=8, safe_until=20), None, Evict("b")),
        (Use(used_at=BUSY, safe_until=12), Use(used_at=BUSY, safe_until=11), None, Wait(2)),
        (Use(used_at=BUSY, safe_until=8), Use(used_at=BUSY, safe_until=11), None, Evict("a")),
        (Use(used_at=1), Use(used_at=BUSY, pinned=True), "b", Evict("b")),
        (Use(used_at=1, pinned=True), Use(used_at=2, pinned=True), None, None),
    ],
)
def test_who_is_evicted(a, b, replaces, step):
    assert next_step(device(a=model(), b=model(), new=refused(50)), "new", {"a": a, "b": b}, 9, replaces) == step


def test_only_a_cramped_model_grows_and_only_into_real_room():
    cramped = model(batch=4, cramped=True)
    assert growth(device(39, a=cramped, b=model()), IDLE) is None
    assert growth(device(40, a=cramped, b=model()), IDLE) == Resize("a", 16)
    assert growth(device(999, a=replace(cramped, cramped=False)), IDLE) is None
