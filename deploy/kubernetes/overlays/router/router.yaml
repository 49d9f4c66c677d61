apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-router
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: headrace
      app.kubernetes.io/component: router
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "29000"
    spec:
      serviceAccountName: headrace-router
      enableServiceLinks: false
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: headrace-router:0.1.0
          args:
            - launch
            - --port=30000
            - --prometheus-port=29000
            - --api-key=$(API_KEY)
            # Without a key of their own, the routes that add and remove workers take the clients'.
            - --control-plane-api-keys=admin:operator:admin:$(ADMIN_KEY)
            - --policy=cache_aware
            - --discovery-provider=kubernetes
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=50051
            - --selector
            - app.kubernetes.io/name=headrace
            - app.kubernetes.io/component=worker
            - --worker-startup-check-interval=2
            - --health-check-interval-secs=5
            - --shutdown-grace-period-secs=60
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: headrace, key: api-key}
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: headrace, key: router-admin-key}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          startupProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
