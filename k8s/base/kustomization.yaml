apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: chiasm

resources:
  - namespace.yaml
  - storage.yaml
  - gateway.yaml
  - encoder.yaml
  - decoder.yaml
  - redis.yaml
  - ray-redis.yaml
  - network.yaml
  - ../../monitoring

configMapGenerator:
  - name: chiasm
    envs: [chiasm.env]
  - name: ray
    envs: [ray.env]

configurations: [rayservice-references.yaml]

replacements:  # the scaler's query names the namespace
  - source: {kind: Namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 1}
