# Puts the encoders on L4s. GPU Feature Discovery sets this label; your node pools may have their own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: vision-encoder}
    patch: |
      - {op: add, path: /spec/template/spec/nodeSelector, value: {nvidia.com/gpu.product: NVIDIA-L4}}
