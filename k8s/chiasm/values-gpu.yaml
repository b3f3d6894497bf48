# One GPU for each encoder and each decoder: helm install ... --values k8s/chiasm/values-gpu.yaml
gateway:
  resources:
    limits: {cpu: "4", memory: 16Gi}

encoder:
  gpu: true
  targetCpuPercent: 35  # one thread feeds the GPU, so a busy encoder uses about one of its two cores
  targetTiles: 32  # a batch running and a batch waiting
  resources:
    requests: {memory: 6Gi}
    limits: {memory: 12Gi}

decoder:
  gpu: true
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {cpu: "4", memory: 24Gi}
