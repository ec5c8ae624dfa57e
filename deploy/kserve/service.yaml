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
      # Added to the runtime's.
      args: [--ready=primary, --fronts=2]
      # For gRPC in place of HTTP:
      # ports: [{name: h2c, containerPort: 9000, protocol: TCP}]
      resources:
        limits:
          nvidia.com/gpu: 1
