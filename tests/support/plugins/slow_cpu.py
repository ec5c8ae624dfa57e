"""The real cpu adapter, on which ONNX Runtime is sure to lose, and the OpenCL engine misbehaves on request."""

import os
import signal
import time

from tests.support.plugins.faults import lasting
from tripod.worker.autotuning import rounds
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.cpu.choice import OPENVINO


class Adapter(CpuAdapter):
    @classmethod
    def open(cls, selector, limits):
        if lasting("quiet"):  # Whatever the other tests are doing.
            rounds._seconds_of_other_programs = lambda server: 0
        return super().open(selector, limits)

    def load(self, model):
        is_kernels = model.variant and "OpenCL" in model.variant
        if is_kernels:
            with open(os.path.join(os.environ["FAULTS"], "loads"), "a") as loads:
                loads.write(f"{os.getpid()}\n")
            in_child = os.getpriority(os.PRIO_PROCESS, 0) > os.getpriority(os.PRIO_PROCESS, os.getppid())
            if lasting("crash-in-child" if in_child else "crash-in-worker"):
                os.kill(os.getpid(), signal.SIGKILL)
            while lasting("hang"):
                time.sleep(1)
        session = super().load(model)
        session.candidates = [each for each in session.candidates if each.variant != OPENVINO]
        start, gain = session.start, 2 if is_kernels and lasting("wrong") else 1

        def slowly(batch):
            time.sleep(0.02 * len(batch) * (bool(is_kernels) == lasting("slow-kernels")))
            collect = start(batch)
            return lambda: gain * collect()

        session.start = slowly
        return session
