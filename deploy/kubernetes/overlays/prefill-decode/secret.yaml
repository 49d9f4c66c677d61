- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: HEADRACE_KV_TRANSFER_SECRET
    valueFrom:
      secretKeyRef: {name: headrace, key: kv-transfer-secret}
