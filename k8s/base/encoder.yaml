apiVersion: apps/v1
kind: Deployment
metadata:
  name: vision-encoder
spec:  # no replicas: the ScaledObject owns that
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/component: encoder}
  template:
    metadata:
      labels: {app.kubernetes.io/component: encoder}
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
      terminationGracePeriodSeconds: 90
      containers:
        - name: encoder
          image: chiasm-encoder
          envFrom:
            - configMapRef: {name: chiasm}
            - secretRef: {name: chiasm-internal, optional: true}
          env:
            - {name: CHIASM_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports: [{name: http, containerPort: 8001}]
          startupProbe:  # half an hour, to download the model
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:  # it starts a thread for each core of its limit
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: kernels, mountPath: /cache}  # compiled kernels outlive the pod
            - {name: models, mountPath: /models}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: kernels, persistentVolumeClaim: {claimName: kernels}}
---
apiVersion: v1
kind: Service
metadata:
  name: vision-encoder
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # gateways probe each address themselves
  selector: {app.kubernetes.io/component: encoder}
  ports: [{name: http, port: 8001}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vision-encoder
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: encoder}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vision-encoder
spec:
  scaleTargetRef: {name: vision-encoder}
  minReplicaCount: 1  # the tiles are counted by encoders, so none could wake the first
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 300
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(chiasm_encoder_tiles{namespace="chiasm"}[1m]))
        threshold: "4"  # tiles, waiting or running, for each encoder
        ignoreNullValues: "false"  # with no data, keep the encoders that there are
