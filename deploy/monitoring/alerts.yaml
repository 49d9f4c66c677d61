groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: absent(headrace_model_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server answers Prometheus. Check its log, and the key that Prometheus sends.

      - alert: HeadraceFailingRequests
        expr: |
          sum by (instance) (rate(headrace_requests_total{status="500"}[5m]))
            / sum by (instance) (rate(headrace_request_duration_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails requests with internal errors. Its log has the cause."

      - alert: HeadraceStalled
        expr: headrace_running_sequences > 0 and increase(headrace_steps_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work but finishes no step."

      # A key that is past its own quota says nothing about capacity.
      - alert: HeadraceOverloaded
        expr: |
          sum(rate(headrace_refusals_total{reason=~"predicted_wait|queue_full|wait_expired|cache_full"}[5m]))
            / sum(rate(headrace_time_to_first_token_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5 requests are refused for load for every 100 served. Add workers.

      - alert: HeadraceSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (le) (rate(headrace_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests wait over 5 s for a first token. Add workers or lower --max-wait.

      - alert: HeadraceCacheTooSmall
        expr: rate(headrace_preemptions_total[5m]) > 0.1 and avg_over_time(headrace_kv_cache_usage_ratio[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} preempts for lack of cache. Raise --kv-cache-tokens."
