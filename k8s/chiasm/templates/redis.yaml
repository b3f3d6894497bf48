{{/* Takes root, component, the key of the password in the Secret, redis-server's flags, and resources. */}}
{{- define "chiasm.redisPod" -}}
metadata:
  labels: {{- include "chiasm.labels" . | nindent 4 }}
spec:
  {{- include "chiasm.podDefaults" .root | nindent 2 }}
  automountServiceAccountToken: false
  containers:
    - name: redis
      image: {{ .root.Values.redis.image }}
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      command:
        - sh
        - -c
        - exec redis-server --requirepass "$REDISCLI_AUTH" --save "" {{ .flags }}
      env:
        - name: REDISCLI_AUTH
          valueFrom: {secretKeyRef: {name: {{ include "chiasm.secretName" .root }}, key: {{ .passwordKey }}}}
        - name: MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory}}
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
      resources: {{ toJson .resources }}
      {{- if eq .component "ray-redis" }}
      volumeMounts: [{name: data, mountPath: /data}]
      {{- end }}
{{- end }}

{{- define "chiasm.redisService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "chiasm.metadata" . | nindent 2 }}
spec:
  selector: {{- include "chiasm.labels" . | nindent 4 }}
  ports: [{name: redis, port: 6379}]
{{- end }}

{{- $cache := dict "root" . "component" "redis" "passwordKey" "REDIS_PASSWORD" "resources" .Values.redis.resources }}
{{- $_ := set $cache "flags" "--maxmemory $((MEMORY_LIMIT / 3 * 2)) --maxmemory-policy allkeys-lru" }}
# The cache of image embeddings and manifests. Losing it costs time, but fails no request.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "chiasm.metadata" $cache | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "chiasm.labels" $cache | nindent 6 }}
  template: {{- include "chiasm.redisPod" $cache | nindent 4 }}
---
{{ include "chiasm.redisService" $cache }}

{{- if .Values.kuberay.enabled }}
{{- $resources := dict "requests" (dict "cpu" "100m" "memory" "256Mi") "limits" (dict "memory" "1Gi") }}
{{- $store := dict "root" . "component" "ray-redis" "passwordKey" "RAY_REDIS_PASSWORD" "resources" $resources }}
{{- $_ = set $store "flags" "--appendonly yes --dir /data --maxmemory-policy noeviction" }}
---
# Ray's control store, from which a new head takes over the running decoders. It must lose nothing.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "chiasm.metadata" $store | nindent 2 }}
spec:
  serviceName: {{ include "chiasm.name" $store }}
  selector:
    matchLabels: {{- include "chiasm.labels" $store | nindent 6 }}
  template: {{- include "chiasm.redisPod" $store | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.kuberay.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources: {requests: {storage: 2Gi}}
---
{{ include "chiasm.redisService" $store }}
{{- end }}
