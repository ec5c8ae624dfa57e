"""The OpenCL backend: ONNX graphs compiled at load into the kernels in `kernels/`."""

import os

# pyopencl reads this as it is imported. A killed worker would leave its cache locked, so `binaries` replaces it.
os.environ["PYOPENCL_NO_CACHE"] = "1"
