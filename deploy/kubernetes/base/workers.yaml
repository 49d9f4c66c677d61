apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  # No replica count: the autoscaler owns it.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: headrace
      app.kubernetes.io/component: worker
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2100 # longer than the start-up probe allows
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise a Service named headrace sets HEADRACE_PORT to "tcp://...".
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # longer than the pre-stop pause plus the drain
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: headrace:cpu
          args: [serve]
          envFrom:
            - configMapRef: {name: headrace}
          env:
            # The next call may reach another pod, so nothing is stored: see overlays/batches.
            - {name: HEADRACE_STORAGE, value: "false"}
            - name: HEADRACE_API_KEY
              valueFrom:
                secretKeyRef: {name: headrace, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: headrace, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # up to 30 minutes to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep serving until every proxy has dropped this pod; SIGTERM then drains
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/component: worker
