# Needs the NVIDIA Container Toolkit. Set CUDA=12 for drivers before 580 or cards before Turing.
services:
  tripod:
    image: tripod:0.2.0-cuda
    build:
      target: cuda
      args:
        CUDA: ${CUDA:-13}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
