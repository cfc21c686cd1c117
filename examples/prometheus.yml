# For a run with metrics.port=9464:
#     prometheus --config.file=examples/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
scrape_configs:
  - job_name: fedrt
    static_configs:
      - targets: ["127.0.0.1:9464"]
