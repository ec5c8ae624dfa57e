apiVersion: v2
name: tripod
description: An inference server for image classifiers, on CUDA, OpenCL or the CPU
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
