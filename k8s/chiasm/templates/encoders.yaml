{{- define "chiasm.scalingBehavior" -}}
behavior:
  scaleUp:
    policies: [{type: Pods, value: 2, periodSeconds: 60}]
  scaleDown:
    stabilizationWindowSeconds: 300
{{- end }}

{{- range include "chiasm.models" . | fromJsonArray }}
{{- if .encoder.enabled }}
{{- $context := dict "root" $ "model" . "component" "encoder" }}
{{- $name := include "chiasm.name" $context }}
---
{{ include "chiasm.replicaDeployment" $context }}
---
{{ include "chiasm.replicaService" $context }}
---
{{ include "chiasm.disruptionBudget" $context }}
---
{{- if $.Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "chiasm.metadata" $context | nindent 2 }}
  annotations:  # KEDA refuses a second autoscaler, so it takes over the one of a release that had no KEDA
    scaledobject.keda.sh/transfer-hpa-ownership: "true"
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .encoder.minReplicas }}
  maxReplicaCount: {{ .encoder.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}
      {{- include "chiasm.scalingBehavior" . | nindent 6 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $.Values.keda.prometheusUrl }}
        query: sum(avg_over_time(chiasm_encoder_tiles{namespace="{{ $.Release.Namespace }}", pod=~"{{ $name }}-[^-]+-[^-]+"}[1m]))
        threshold: {{ quote .encoder.targetTiles }}
        ignoreNullValues: "false"  # with no data, keep the encoders that there are
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "chiasm.metadata" $context | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .encoder.minReplicas }}
  maxReplicas: {{ .encoder.maxReplicas }}
  {{- include "chiasm.scalingBehavior" . | nindent 2 }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .encoder.targetCpuPercent }}}
{{- end }}
{{- end }}
{{- end }}
