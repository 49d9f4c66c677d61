# A worker with one request already uses all its cores, so CPU use says nothing. Queue time does.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headrace-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: headrace-worker}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: mean_queue_seconds} # see deploy/monitoring/prometheus-adapter.yaml
        target: {type: AverageValue, averageValue: "1"}
  # Queue time is near zero below capacity and leaps above it, so move in small steps.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
