# Blocks cross unencrypted, and reveal prompts. This adds to the router overlay's policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace-kv-transfer
spec:
  podSelector:
    matchLabels: {headrace/role: prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {headrace/role: decode}
      ports: [{port: 50052}]
