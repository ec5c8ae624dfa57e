global:
  scrape_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tripod
    authorization:
      credentials_file: /tmp/api-key
    static_configs:
      - targets: [tripod:8000]
