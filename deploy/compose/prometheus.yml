global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: sdcp
    static_configs:  # write-extra appends to a copy of this list, so it comes last
      - targets: ["frontend:9090", "router:9090", "cache:9090", "verifier:9090", "drafter:9090"]
