image:
  # Build the image from the Dockerfile and push it where the cluster can pull it.
  repository: tripod
  # Such as 0.2.0-cuda. Empty means the Dockerfile's target for the vendor (cuda, opencl or cpu), which a rollback cannot take back.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # nvidia, amd, intel or none. The vendor's device plugin must be installed.
  vendor: nvidia
  count: 1
  # Replaces the vendor's usual resource, as for a MIG slice or gpu.intel.com/xe.
  resourceName: ""
  runtimeClassName: ""
  # AMD and Intel: the number of the nodes' render group.
  renderGroup: null

# Hub ids, or paths below /models. Empty serves the whole of modelVolume, or else the image's default.
models: []
# Mounted read-only at /models, such as {persistentVolumeClaim: {claimName: models}}.
modelVolume: {}
# The only writable place, an emptyDir unless set. A claim keeps downloads and compiled kernels across restarts.
cacheVolume: {}

# any: a pod that lost its GPU goes on answering from the CPU. primary: it leaves the Service. all: every model must work.
ready: any
requestTimeoutSeconds: 60
# After SIGTERM a pod goes on accepting for this long, until every node has stopped sending to it.
drainDelaySeconds: 10
# How long the first download and load may take.
startupSeconds: 900
# HTTP and decoder processes in each pod. Tripod sizes them by the CPU limit, or by the whole node if there is none.
fronts: null
decoders: null
extraArgs: []
extraEnv: []

# One key with every right. The ServiceMonitor sends this key, so it needs one even beside an access file.
apiKey:
  secretName: ""
  secretKey: api-key
# Named keys: a Secret that holds the file which `tripod key` writes. A pod reads it again on SIGHUP.
accessFile:
  secretName: ""
  secretKey: keys.toml

replicas: 2
# true starts a new pod before an old one stops, which needs a spare GPU. false stops one first, so keep 2 or more replicas.
surge: true
disruptionBudget: true

resources:
  requests:
    cpu: "4"
    memory: 4Gi
  limits:
    memory: 8Gi

service:
  type: ClusterIP
  port: 8000
  # Also serves the Open Inference Protocol over gRPC, on this port of the Service. Triton's is 8001.
  grpcPort: null

# Needs an adapter that offers tripod_queue_depth as a pod metric, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  queueDepth: 16

# Needs the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

nodeSelector: {}
tolerations: []
affinity: {}
