{{/* Who may call whom. Outgoing calls are open, since images, models and traces can be anywhere. */}}

{{/* Takes the root context and then components, and selects those pods of this release. */}}
{{- define "chiasm.peers" -}}
{{- $root := first . }}
{{- range rest . }}
- podSelector:
    matchLabels: {{- include "chiasm.labels" (dict "root" $root "component" .) | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $components := list "gateway" "encoder" "decoder" "redis" }}
{{- if .Values.kuberay.enabled }}{{ $components = concat $components (list "ray-head" "ray-redis") }}{{ end }}
{{- $prometheus := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.monitoring.namespace)) }}
{{- range $components }}
{{- $context := dict "root" $ "component" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "chiasm.metadata" $context | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "chiasm.labels" $context | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq . "gateway" }}
    - ports: [{port: 8000}]
    {{- else if eq . "encoder" }}
    - from:
        {{- include "chiasm.peers" (list $ "gateway" "decoder") | indent 8 }}
        - {{ toJson $prometheus }}
      ports: [{port: 8001}]
    {{- else if eq . "decoder" }}
    - from:
        {{- include "chiasm.peers" (list $ "gateway") | indent 8 }}
        - {{ toJson $prometheus }}
      ports: [{port: 8002}]
    {{- else if eq . "redis" }}
    - from: {{- include "chiasm.peers" (list $ "gateway" "encoder" "decoder") | indent 8 }}
      ports: [{port: 6379}]
    {{- else if eq . "ray-redis" }}
    - from: {{- include "chiasm.peers" (list $ "ray-head") | indent 8 }}
      ports: [{port: 6379}]
    {{- else if eq . "ray-head" }}
    - from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
      ports: [{port: 8265}]
    {{- end }}
    {{- if and $.Values.kuberay.enabled (has . (list "decoder" "ray-head")) }}
    - from: {{- include "chiasm.peers" (list $ "ray-head" "decoder") | indent 8 }}
    {{- end }}
{{- end }}
{{- end }}
