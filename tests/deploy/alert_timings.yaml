# For `promtool test rules`: with the real waits, each alert is silent at the first time and fires at the second.
rule_files: [../../deploy/compose/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tripod"}', values: 1 1 0x30}
    promql_expr_test:
      - {eval_time: 3m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 4m, expr: 'count(ALERTS{alertname="TripodDown", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_device_up{device="cuda:0"}', values: 1 1 0x30}
    promql_expr_test:
      - {eval_time: 6m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 7m, expr: 'count(ALERTS{alertname="TripodDeviceDown", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_on_fallback{model="birds"}', values: 0 0 1x30}
    promql_expr_test:
      - {eval_time: 6m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 7m, expr: 'count(ALERTS{alertname="TripodOnFallback", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_model_failed{model="birds", version="2"}', values: 0 0 1x30}
    promql_expr_test:
      - {eval_time: 3m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 4m, expr: 'count(ALERTS{alertname="TripodModelBroken", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_model_evictions_total{model="birds", version="2"}', values: 0+6x20 180+60x30}
    promql_expr_test:
      - {eval_time: 30m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 32m, expr: 'count(ALERTS{alertname="TripodModelsSwapping", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_worker_restarts_total{device="cuda:0"}', values: 0x20 1 2 2 3 4 5}
    promql_expr_test:
      - {eval_time: 23m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 25m, expr: 'count(ALERTS{alertname="TripodWorkerRestarting", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_errors_total{code="queue_full"}', values: 0x10 50x20 60+10x20}
    promql_expr_test:
      - {eval_time: 36m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 37m, expr: 'count(ALERTS{alertname="TripodOverloaded", alertstate="firing"})', exp_samples: [{value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'tripod_device_sensor{device="cuda:0", sensor="ecc_errors"}', values: 0 0 1x30}
    promql_expr_test:
      - {eval_time: 1m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 2m, expr: 'count(ALERTS{alertname="TripodEccErrors", alertstate="firing"})', exp_samples: [{value: 1}]}
  # Birds go from 10% to 90%. Whales stay at 50%, and moths rise on too few results.
  - interval: 1m
    input_series:
      - {series: 'tripod_predictions_total{model="birds", version="1", label=""}', values: 0+1x60 69+9x40}
      - {series: 'tripod_predictions_total{model="birds", version="1", label="robin"}', values: 0+9x60 541+1x40}
      - {series: 'tripod_predictions_total{model="whales", version="1", label=""}', values: 0+5x100}
      - {series: 'tripod_predictions_total{model="whales", version="1", label="orca"}', values: 0+5x100}
      - {series: 'tripod_predictions_total{model="moths", version="1", label=""}', values: 0x60 1+1x40}
      - {series: 'tripod_predictions_total{model="moths", version="1", label="hawk"}', values: 0+2x100}
    promql_expr_test:
      - {eval_time: 80m, expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', exp_samples: []}
      - {eval_time: 81m, expr: 'count(ALERTS{alertname="TripodNoneOfTheseRising", alertstate="firing"})', exp_samples: [{value: 1}]}
      - {eval_time: 100m, expr: 'count_over_time(ALERTS{model!="birds"}[2h])', exp_samples: []}
  - interval: 1m
    input_series:
      - {series: tripod_prediction_log_dropped_lines_total, values: 0x10 5+5x20}
    promql_expr_test:
      - {eval_time: 15m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - {eval_time: 16m, expr: 'count(ALERTS{alertname="TripodPredictionLogDropping", alertstate="firing"})', exp_samples: [{value: 1}]}
