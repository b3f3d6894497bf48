# The cache of rows and manifests. Losing it costs time, never a request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8.2-alpine
          command:
            - sh
            - -c
            - >-
              exec redis-server --requirepass "$REDISCLI_AUTH" --protected-mode no --save ""
              --maxmemory 2gb --maxmemory-policy allkeys-lru
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: chiasm-internal, key: REDIS_PASSWORD, optional: true}
          ports: [{name: redis, containerPort: 6379}]
          startupProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 250m, memory: 2560Mi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/component: redis}
  ports: [{name: redis, port: 6379}]
