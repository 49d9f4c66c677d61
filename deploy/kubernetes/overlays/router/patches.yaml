# Clients keep their address, and now reach the router.
apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector:
    app.kubernetes.io/component: router
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          ports:
            - {name: grpc, containerPort: 50051}
