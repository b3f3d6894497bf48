apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

# Add newName to each, for the registry that you pushed it to.
images:
  - {name: chiasm-gateway, newTag: 0.1.0}
  - {name: chiasm-encoder, newTag: 0.1.0-cuda}
  - {name: chiasm-decoder, newTag: 0.1.0-cuda}

components:
  - ../../components/gpu
#  - ../../components/decoder-multi-gpu
#  - ../../components/encoder-cheaper-gpu
#  - ../../components/encoder-gpu-share
#  - ../../components/no-spare-gpu
#  - ../../components/single-node
