# Ray's control store, from which a new head takes over the running decoders. It must lose nothing.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ray-redis
spec:
  serviceName: ray-redis
  selector:
    matchLabels: {app.kubernetes.io/component: ray-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/component: ray-redis}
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
              --appendonly yes --dir /data --maxmemory-policy noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: chiasm-ray-redis, key: password, optional: true}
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
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: ray-redis
spec:
  selector: {app.kubernetes.io/component: ray-redis}
  ports: [{name: redis, port: 6379}]
