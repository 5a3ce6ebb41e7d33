# Scrapes skyweb. See docs/operations/monitoring.md.
rule_files: [prometheus-alerts.yml]
scrape_configs:
  - job_name: skyweb
    scrape_interval: 30s
    scheme: https
    metrics_path: /metrics  # If skyweb is served under a path, put that first.
    authorization:
      credentials_file: skyweb.token
    # List only one address: every web process reports the whole server's figures.
    static_configs:
      - targets: [skyweb.example.com]
