apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  strategy: # the old pod must let go of the volume first
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: HEADRACE_STORAGE, value: "true"}
            - {name: HEADRACE_DATA_DIR, value: /data}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: headrace-data}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headrace-worker
spec:
  minReplicas: 1
  maxReplicas: 1
