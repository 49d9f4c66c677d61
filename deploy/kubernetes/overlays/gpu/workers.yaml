apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  strategy: # a cluster may have no spare GPU for a surge
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          resources:
            requests: {memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
