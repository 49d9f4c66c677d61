apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 30Gi}
