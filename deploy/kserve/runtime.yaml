apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tripod
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  # Not chosen automatically, since the stock runtimes claim these formats too.
  # A service that gives its format's version is refused unless the same text stands here.
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: pytorch, version: "1"}
    - {name: pytorch, version: "2"}
    - {name: huggingface, version: "1"}
    # These need an image built with EXTRAS=tflite,keras.
    - {name: tflite, version: "2"}
    - {name: keras, version: "2"}
    - {name: keras, version: "3"}
  containers:
    - name: kserve-container
      image: tripod:0.2.0-cuda
      # No port is declared: KServe takes 8080 unless a service names one, and Knative allows only one in all.
      args: [serve, "{{.Name}}=/mnt/models", --port=8080, --grpc-port=9000, --drain-delay=10]
      # KServe's own probe only opens a connection, which succeeds while the model is still loading.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      # Knative sends an HTTP liveness probe to the service's port, whichever port the probe names. That fails for
      # ever if the service's port is gRPC's, so a command asks instead.
      livenessProbe:
        exec:
          command:
            - python
            - -c
            - |
              from http.client import HTTPConnection
              connection = HTTPConnection("127.0.0.1", 8080, timeout=4)
              connection.request("GET", "/v2/health/live")
              raise SystemExit(connection.getresponse().status != 200)
        initialDelaySeconds: 10
        timeoutSeconds: 5
      resources:
        requests: {cpu: "4", memory: 4Gi}
        limits: {cpu: "8", memory: 8Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile:
          type: RuntimeDefault
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: cache
          mountPath: /cache
  volumes:
    - name: cache
      emptyDir: {}
