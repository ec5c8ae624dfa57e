apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tripod
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2]
  # Not chosen automatically, since the stock runtimes claim these formats too.
  supportedModelFormats:
    - name: onnx
    - name: pytorch
    - name: huggingface
  containers:
    - name: kserve-container
      image: tripod:cuda
      args: [serve, "{{.Name}}=/mnt/models", --port=8080, --drain-delay=10]
      ports:
        - containerPort: 8080
          protocol: TCP
      # KServe's own probe only opens a connection, which succeeds while the model is still loading.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 10
        timeoutSeconds: 5
      resources:
        requests: {cpu: "4", memory: 4Gi}
        limits: {cpu: "8", memory: 8Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: cache
          mountPath: /cache
  volumes:
    - name: cache
      emptyDir: {}
