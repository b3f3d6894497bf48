# Upgrades that never ask for one more GPU. See "Upgrading" in docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: vision-encoder}
    patch: |
      - {op: replace, path: /spec/strategy/rollingUpdate, value: {maxSurge: 0, maxUnavailable: 1}}
  - target: {kind: RayService}
    patch: |
      - {op: add, path: /spec/upgradeStrategy, value: {type: None}}
