# docker compose up                         the CPU server, on port 8000
# docker compose up gpu                     the GPU server alone, on port 8001
# docker compose --profile monitoring up    adds Prometheus (9090) and Grafana (3000)
name: headrace

x-server: &server
  environment:
    HEADRACE_API_KEY: ${HEADRACE_API_KEY:?choose the key that clients will send}
    HEADRACE_MODEL: ${HEADRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    HEADRACE_DATA_DIR: /data
    HEADRACE_DRAIN_TIMEOUT: "60"
    HF_TOKEN: ${HF_TOKEN:-}
  networks:
    default:
      aliases: [headrace] # Prometheus scrapes whichever servers answer to this name
  init: true
  restart: unless-stopped
  stop_grace_period: 75s # longer than the drain
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  cpu:
    <<: *server
    image: headrace:cpu
    pull_policy: never
    build:
      context: ..
      target: cpu
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models", "cpu-data:/data"]

  gpu:
    <<: *server
    profiles: [gpu]
    image: headrace:cuda
    pull_policy: never
    build:
      context: ..
      target: cuda
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["models:/models", "gpu-data:/data"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [api_key]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment: # for viewing only: there is no account, so no default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
    volumes:
      - ./monitoring/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/headrace.yaml:ro
      - ./monitoring/grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headrace.yaml:ro
      - ./monitoring/grafana/dashboard.json:/etc/grafana/dashboards/headrace.json:ro
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  api_key:
    environment: HEADRACE_API_KEY

volumes:
  models:
  cpu-data:
  gpu-data:
  prometheus:
