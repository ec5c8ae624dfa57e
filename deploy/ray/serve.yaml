# serve run deploy/ray/serve.yaml
proxy_location: EveryNode
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: tripod
    route_prefix: /
    import_path: tripod:ray_app
    # Any of Tripod's settings, and what each replica asks of Ray. Leave num_gpus out to run on CPUs.
    args:
      model: microsoft/resnet-50
      num_gpus: 1
      num_cpus: 4
      decoders: 4
    deployments:
      - name: tripod
        max_ongoing_requests: 64
        # For each proxy. Any more get 503.
        max_queued_requests: 256
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 32
