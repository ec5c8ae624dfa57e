"""An adapter that takes time and no CPU, as a card does. Its class for an image is the red of the first pixel."""

import time

import numpy as np

from tripod_backends import Adapter, Device, Memory, Session

BATCH_SECONDS = 0.08


class PacedSession(Session):
    engine = "sleep"

    def __init__(self, model):
        self.max_batch, self._outputs = model.max_batch, model.outputs

    def run(self, batch):
        time.sleep(BATCH_SECONDS)
        scores = np.zeros((len(batch), self._outputs), np.float32)
        scores[np.arange(len(batch)), batch[:, 0, 0, 0]] = 10
        return scores

    def close(self):
        self._outputs = None


class PacedAdapter(Adapter):
    api_version = 1

    @classmethod
    def devices(cls):
        return [Device(id="paced:0", backend="paced", name="Paced", kind="accelerator", total_bytes=1 << 30)]

    @classmethod
    def open(cls, selector, limits):
        adapter = cls()
        (adapter.device,) = cls.devices()
        return adapter

    def load(self, model):
        return PacedSession(model)

    def memory(self):
        return Memory(limit_bytes=1 << 30, used_bytes=0, enforced=False)

    def close(self):
        self.device = None
