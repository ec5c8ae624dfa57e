apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: birds
spec:
  predictor:
    model:
      runtime: tripod
      protocolVersion: v2
      modelFormat:
        name: onnx
      # A folder with one model and, if it needs them, its settings and labels.
      storageUri: pvc://models/birds
      args: [--ready=primary]
      resources:
        limits:
          nvidia.com/gpu: 1
