apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: HEADRACE_KV_ROLE, value: prefill}
            - {name: HEADRACE_KV_TRANSFER_PORT, value: "50052"}
            - name: HEADRACE_KV_TRANSFER_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: kv-transfer, containerPort: 50052}
---
# Both kinds of worker read the decode side's settings, since their blocks must match.
$patch: delete
apiVersion: v1
kind: ConfigMap
metadata:
  name: headrace
---
$patch: delete
apiVersion: v1
kind: Service
metadata:
  name: headrace
