# These hold only where the cluster's network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/component: worker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: headrace
              app.kubernetes.io/component: router
      ports: [{port: 50051}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace-router
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 30000}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 29000}]
