# promtool test rules alerts.test.yaml
# Each case holds the series of a server in trouble, and of one that only looks like it.
rule_files: [alerts.yaml]

tests:
  - name: down only when no server is left
    interval: 1m
    input_series:
      - {series: 'headrace_model_info{instance="a"}', values: 1x4 stale}
      - {series: 'headrace_model_info{instance="b"}', values: 1x14 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: HeadraceDown, exp_alerts: []}
      - eval_time: 18m
        alertname: HeadraceDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No server answers Prometheus. Check its log, and the key that Prometheus sends.

  - name: internal errors count, even when nothing succeeds; refusals and bad requests do not
    interval: 1m
    input_series:
      - {series: 'headrace_requests_total{instance="a",status="500"}', values: 0+5x15}
      - {series: 'headrace_request_duration_seconds_count{instance="a"}', values: 0x15}
      - {series: 'headrace_requests_total{instance="b",status="500"}', values: 0+1x15}
      - {series: 'headrace_requests_total{instance="b",status="503"}', values: 0+500x15}
      - {series: 'headrace_requests_total{instance="b",status="400"}', values: 0+500x15}
      - {series: 'headrace_request_duration_seconds_count{instance="b"}', values: 0+500x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: HeadraceFailingRequests
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a fails requests with internal errors. Its log has the cause.

  - name: a stalled server, an idle one and a busy one
    interval: 1m
    input_series:
      - {series: 'headrace_running_sequences{instance="a"}', values: 3x10}
      - {series: 'headrace_steps_total{instance="a"}', values: 70x10}
      - {series: 'headrace_running_sequences{instance="b"}', values: 0x10}
      - {series: 'headrace_steps_total{instance="b"}', values: 70x10}
      - {series: 'headrace_running_sequences{instance="c"}', values: 3x10}
      - {series: 'headrace_steps_total{instance="c"}', values: 0+900x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: HeadraceStalled
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a has work but finishes no step.

  - name: refusals for a quota throughout, and for load after 20 minutes
    interval: 1m
    input_series:
      - {series: 'headrace_refusals_total{reason="requests_per_minute"}', values: 0+100x40}
      - {series: 'headrace_refusals_total{reason="predicted_wait"}', values: 0x19 0+10x20}
      - {series: headrace_time_to_first_token_seconds_count, values: 0+100x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: HeadraceOverloaded, exp_alerts: []}
      - eval_time: 38m
        alertname: HeadraceOverloaded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than 5 requests are refused for load for every 100 served. Add workers.

  - name: one request in twenty is slow, and after 20 minutes every second one
    interval: 1m
    input_series:
      - {series: 'headrace_time_to_first_token_seconds_bucket{le="5.0"}', values: 0+95x19 1900+50x20}
      - {series: 'headrace_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+100x40}
      - {series: 'headrace_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: HeadraceSlowFirstToken, exp_alerts: []}
      - eval_time: 38m
        alertname: HeadraceSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A tenth of requests wait over 5 s for a first token. Add workers or lower --max-wait.

  - name: preemption for lack of cache, and for fairness between keys
    interval: 1m
    input_series:
      - {series: 'headrace_preemptions_total{instance="a"}', values: 0+30x20}
      - {series: 'headrace_kv_cache_usage_ratio{instance="a"}', values: 0.98x20}
      - {series: 'headrace_preemptions_total{instance="b"}', values: 0+30x20}
      - {series: 'headrace_kv_cache_usage_ratio{instance="b"}', values: 0.3x20}
    alert_rule_test:
      - eval_time: 18m
        alertname: HeadraceCacheTooSmall
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a preempts for lack of cache. Raise --kv-cache-tokens.
