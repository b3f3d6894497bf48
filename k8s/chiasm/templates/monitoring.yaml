{{- if .Values.monitoring.enabled }}
{{- $labels := include "chiasm.labels" (dict "root" .) | fromYaml }}
{{- $selected := merge dict $labels .Values.monitoring.labels }}
# Not a ServiceMonitor, whose `service` label would displace the gateway's own.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $selected }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, encoder, decoder]}
  podMetricsEndpoints:
    - port: http
      interval: 5s  # a queue of tiles can come and go in seconds
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: chiasm-$1
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $selected }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}  # what Grafana's sidecar looks for
data:
  chiasm.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
