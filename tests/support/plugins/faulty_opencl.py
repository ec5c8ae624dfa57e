"""The real OpenCL adapter on a real driver, with faults put in at pyopencl's edge."""

import pyopencl as cl

from tests.support.plugins.faults import once
from tripod_backends.opencl.adapter import OpenClAdapter

_enqueue = cl.enqueue_nd_range_kernel
_dead = False


def driver_error(code, kind=cl.RuntimeError):
    return kind(cl._cl._ErrorRecord(routine="clEnqueueNDRangeKernel", code=code, msg=""))


def _faulty(queue, kernel, *arguments):
    global _dead
    _dead = _dead or once("dead")
    if _dead or (kernel.function_name != "probe" and once("resources")):
        raise driver_error(cl.status_code.OUT_OF_RESOURCES)
    return _enqueue(queue, kernel, *arguments)


class Adapter(OpenClAdapter):
    @classmethod
    def open(cls, selector, limits):
        cl.enqueue_nd_range_kernel = _faulty
        return super().open(selector, limits)
