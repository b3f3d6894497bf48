# Gives each encoder a MIG slice, a seventh of an 80 GB A100 or H100, under the "mixed" MIG strategy.
# For a time-sliced GPU, name nvidia.com/gpu.shared instead.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: vision-encoder}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1mig-1g.10gb, value: 1}
