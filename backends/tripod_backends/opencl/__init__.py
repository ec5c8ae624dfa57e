"""The OpenCL backend: ONNX graphs compiled at load into the kernels in `kernels/`."""
