"""A third-party adapter, on the public interface alone, that computes `graphs.quadrants` and misbehaves on request."""

import os
import signal
import sys
import time

import numpy as np

from tests.support.plugins.faults import lasting, once
from tripod_backends import (
    Adapter,
    Device,
    InferenceFailed,
    Memory,
    OutOfMemory,
    Session,
    Unavailable,
    select_device,
)

CRASHES, FAILS, NOT_FINITE, SLOW = 251, 252, 253, 254
"""Greys that do harm."""


class FaultySession(Session):
    engine = "numpy"

    def __init__(self, model):
        self.max_batch, self._model = model.max_batch, model
        self.in_flight = 2 if model.name == "overlapping" else 1

    def run(self, batch):
        greys = set(batch.reshape(len(batch), -1).min(axis=1).tolist())
        if CRASHES in greys:
            os._exit(9)
        if FAILS in greys:
            raise InferenceFailed("a kernel refused")
        if len(batch) > 2 and lasting("tight"):
            raise OutOfMemory("another job took the memory")
        time.sleep(3600 if once("hang") else 0.3 if SLOW in greys else 0.05 * len(batch) * lasting("slow"))
        tensor = self._model.input.tensor(batch)
        scores = tensor.reshape(len(batch), 3, 2, 8, 2, 8).mean(axis=(3, 5)).reshape(len(batch), 12)
        scores[(scores == NOT_FINITE).all(axis=1) | lasting("nan")] = np.nan
        return scores + 50 * lasting("wrong")

    def close(self):
        self._model = None


def _hold_the_interpreter(seconds):
    sys.setswitchinterval(3600)
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


class FaultyAdapter(Adapter):
    api_version = 1

    @classmethod
    def devices(cls):
        if lasting("absent"):
            return []
        if lasting("shifted"):  # The card has gone, and the next in the list has its id.
            return [Device(id="faulty:0", backend="faulty", name="A processor", kind="cpu", total_bytes=1 << 30)]
        return [Device(id="faulty:0", backend="faulty", name="Faulty", kind="accelerator", total_bytes=1 << 30)]

    @classmethod
    def open(cls, selector, limits):
        if lasting("gone"):
            raise Unavailable("the card fell off the bus")
        adapter = cls()
        adapter.device = select_device(selector, cls.devices())
        return adapter

    def load(self, model):
        if model.name == "killer":
            os._exit(9)
        if once("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if once("frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if once("busy"):
            _hold_the_interpreter(6)
        while lasting("loading"):
            time.sleep(0.02)
        return FaultySession(model)

    def memory(self):
        return Memory(limit_bytes=1 << 30, used_bytes=0, enforced=False)

    def close(self):
        self.device = None
