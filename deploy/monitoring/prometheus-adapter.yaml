# Values for prometheus-adapter's Helm chart: the metric that the autoscaler reads.
rules:
  custom:
    - seriesQuery: headrace_queue_time_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: mean_queue_seconds}
      # clamp_min makes an idle worker report 0, not NaN.
      metricsQuery: |
        sum by (<<.GroupBy>>) (rate(headrace_queue_time_seconds_sum{<<.LabelMatchers>>}[3m]))
          / clamp_min(sum by (<<.GroupBy>>) (rate(headrace_queue_time_seconds_count{<<.LabelMatchers>>}[3m])), 1e-9)
