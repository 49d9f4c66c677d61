apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/component: worker
  ports:
    - {name: http, port: 8000, targetPort: http}
