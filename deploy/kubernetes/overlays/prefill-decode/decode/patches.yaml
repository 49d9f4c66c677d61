apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  selector:
    matchLabels: {headrace/role: decode}
  template:
    metadata:
      labels: {headrace/role: decode}
    spec:
      containers:
        - name: worker
          env:
            - {name: HEADRACE_KV_ROLE, value: decode}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-worker
spec:
  selector:
    matchLabels: {headrace/role: decode}
