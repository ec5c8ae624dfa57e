apiVersion: 1
providers:
  - name: tripod
    type: file
    options:
      path: /etc/grafana/dashboards
