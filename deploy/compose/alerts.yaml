groups:
  - name: tripod
    rules:
      - alert: TripodDown
        expr: up{job="tripod"} == 0 or tripod_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Tripod cannot answer. Read /health and its log."
      - alert: TripodDeviceDown
        expr: tripod_device_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} is not ready. /v1/devices gives the reason."
      - alert: TripodOnFallback
        expr: tripod_on_fallback == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} runs on its fallback. Run tripod doctor on the host."
      - alert: TripodModelBroken
        expr: tripod_model_failed == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.model }} cannot be served. /health gives the reason."
      - alert: TripodModelsSwapping
        expr: sum without (model, version) (rate(tripod_model_evictions_total[5m])) > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests keep waiting for evicted models. Raise --memory-limit, or serve fewer here."
      - alert: TripodWorkerRestarting
        expr: increase(tripod_worker_restarts_total[15m]) > 3
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} keeps losing its worker. Check the driver's log."
      - alert: TripodOverloaded
        expr: rate(tripod_errors_total{code=~"queue_full|deadline_exceeded"}[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Requests are being refused. Add replicas, devices or cores."
      - alert: TripodEccErrors
        expr: tripod_device_sensor{sensor="ecc_errors"} > 0
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }} has uncorrected memory errors. Take the card out of service."
      # Versions and replicas are summed, so a new version is compared with the one before it.
      - alert: TripodNoneOfTheseRising
        expr: |
          sum by (model) (increase(tripod_predictions_total{label=""}[30m]))
            / (sum by (model) (increase(tripod_predictions_total[30m])) >= 100)
          - sum by (model) (increase(tripod_predictions_total{label=""}[6h] offset 30m))
            / (sum by (model) (increase(tripod_predictions_total[6h] offset 30m)) >= 100)
          > 0.15
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} answers none of these more often than it did. Look at its recent images."
      - alert: TripodPredictionLogDropping
        expr: rate(tripod_prediction_log_dropped_lines_total[2m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The prediction log is losing lines. Its disk is full or too slow."
