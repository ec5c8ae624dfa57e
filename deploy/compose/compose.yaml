# docker compose up                                           the CPU
# docker compose -f compose.yaml -f nvidia.yaml up            an NVIDIA card
# docker compose -f compose.yaml -f dri.yaml [-f kfd.yaml] up an Intel or AMD card
# Add -f grpc.yaml for gRPC, and --profile monitoring for Prometheus and Grafana.
name: tripod

services:
  tripod:
    image: tripod:0.2.0-cpu
    build:
      context: ../..
      target: cpu
      args:
        EXTRAS: ${EXTRAS:-}
    ports:
      - ${LISTEN:-127.0.0.1}:8000:8000
    # Each is passed on only if it is set.
    environment:
      - TRIPOD_MODEL
      - TRIPOD_API_KEY
      - TRIPOD_FRONTS
    volumes:
      - ${MODELS:-./models}:/models:ro
      - cache:/cache
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 70s

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    environment:
      TRIPOD_API_KEY: ${TRIPOD_API_KEY:-none}
    # Prometheus reads a key only from a file.
    entrypoint: [sh, -c, 'printf %s "$$TRIPOD_API_KEY" > /tmp/api-key && exec prometheus --config.file=/etc/prometheus/prometheus.yaml']
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tripod.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tripod.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/tripod.json:ro

volumes:
  cache:
