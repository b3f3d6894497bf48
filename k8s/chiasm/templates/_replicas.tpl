{{/* What encoders and decoders have in common. Each template takes a dict of root, model and component. */}}

{{- define "chiasm.replicaPod" -}}
{{- $values := .root.Values }}
{{- $service := get .model .component }}
{{- $isDecoder := eq .component "decoder" }}
{{- $isRayWorker := and $isDecoder $values.kuberay.enabled }}
{{- $workers := mul ($service.tensorParallelSize | default 1) ($service.pipelineParallelSize | default 1) }}
{{- $resources := deepCopy $service.resources }}
{{- $tolerations := $service.tolerations }}
{{- if $service.gpu }}
  {{- $gpus := dict $service.gpuResource $workers }}
  {{- $resources = merge $resources (dict "requests" $gpus "limits" $gpus) }}
  {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
metadata:
  labels: {{- include "chiasm.labels" . | nindent 4 }}
spec:
  {{- include "chiasm.podDefaults" .root | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 30 }}
  nodeSelector: {{ toJson $service.nodeSelector }}
  tolerations: {{ toJson $tolerations }}
  containers:
    - name: {{ .component }}
      {{- include "chiasm.image" . | nindent 6 }}
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      env:
        - name: CHIASM_HOST
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- include "chiasm.modelEnv" . | indent 8 }}
        {{- if $isRayWorker }}
        {{- include "chiasm.rayEnv" . | nindent 8 }}
        - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}  # how long it serves with no head
        {{- end }}
        {{- include "chiasm.commonEnv" .root | indent 8 }}
      ports: [{name: http, containerPort: {{ ternary 8002 8001 $isDecoder }}}]
      readinessProbe:
        httpGet: {path: /ready, port: http}
        timeoutSeconds: 5
      {{- if $isRayWorker }}
      {{- include "chiasm.rayNodeProbes" . | nindent 6 }}
      lifecycle:
        preStop:
          exec: {command: [python, -m, chiasm_decoder.drain]}
      {{- else }}
      startupProbe:  # half an hour, to download the model
        httpGet: {path: /health, port: http}
        periodSeconds: 2
        failureThreshold: 900
      livenessProbe:  # a decoder gets five minutes, in which the Ray Serve in its pod can replace its replica
        httpGet: {path: /health, port: http}
        timeoutSeconds: 5
        failureThreshold: {{ ternary 30 6 $isDecoder }}
      {{- end }}
      resources: {{ toJson $resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: kernels, mountPath: /cache}
        - {name: models, mountPath: /models}
        {{- if $isDecoder }}
        - {name: shared-mem, mountPath: /dev/shm}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- range list "kernels" "models" }}
    - name: {{ . }}
      {{ include "chiasm.storageSource" (dict "root" $.root "name" .) }}
    {{- end }}
    {{- if $isDecoder }}
    - name: shared-mem  # Ray's object store and NCCL need more than a container is given
      emptyDir: {medium: Memory, sizeLimit: {{ ternary "2Gi" "256Mi" (gt $workers 1) }}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "chiasm.replicaDeployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "chiasm.metadata" . | nindent 2 }}
spec:
  {{- if eq .component "decoder" }}
  replicas: {{ .model.decoder.minReplicas }}
  {{- end }}
  progressDeadlineSeconds: 2400  # longer than the startup probe allows
  {{- include "chiasm.strategy" (not .root.Values.noSpareGpu) | nindent 2 }}
  selector:
    matchLabels: {{- include "chiasm.labels" . | nindent 6 }}
  template: {{- include "chiasm.replicaPod" . | nindent 4 }}
{{- end }}

{{- define "chiasm.replicaService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "chiasm.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # gateways probe each address themselves
  selector: {{- include "chiasm.labels" . | nindent 4 }}
  ports: [{name: http, port: {{ ternary 8002 8001 (eq .component "decoder") }}}]
{{- end }}
