apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [alerts.yaml, podmonitor.yaml]

configMapGenerator:
  - name: chiasm-dashboard
    files: [grafana/chiasm.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # what Grafana's sidecar looks for
