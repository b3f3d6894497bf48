- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: CHIASM_DEVICE, value: cuda}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
    limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
