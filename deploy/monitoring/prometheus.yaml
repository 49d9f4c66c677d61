global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: headrace
    authorization:
      credentials_file: /run/secrets/api_key
    dns_sd_configs:
      - {names: [headrace], type: A, port: 8000}
