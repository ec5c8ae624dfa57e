# The image is a Ray GPU image with tripod-server[cuda,ray] installed in it.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tripod
spec:
  serveConfigV2: |
    applications:
      - name: tripod
        route_prefix: /
        import_path: tripod:ray_app
        args:
          model: microsoft/resnet-50
          num_gpus: 1
          num_cpus: 4
          decoders: 4
          max_queued_requests: 256
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: ray-head
              image: tripod-ray
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            containers:
              - name: ray-worker
                image: tripod-ray
                resources:
                  limits: {cpu: "6", memory: 12Gi, nvidia.com/gpu: 1}
