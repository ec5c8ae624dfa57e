# After dri.yaml, for AMD cards on ROCm's OpenCL driver.
services:
  tripod:
    devices:
      - /dev/kfd:/dev/kfd
