# Not a ServiceMonitor, whose `service` label would displace the gateway's own.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: chiasm
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, encoder, decoder]}
  podMetricsEndpoints:
    - port: http
      interval: 5s  # a queue of tiles can come and go in seconds
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: chiasm-$1
