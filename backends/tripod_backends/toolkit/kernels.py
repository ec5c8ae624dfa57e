"""For `tripod tune` and `tripod bench --layers`: timing the OpenCL kernels."""

from tripod_backends.opencl.tuning import time_launches, tune

__all__ = ["time_launches", "tune"]
