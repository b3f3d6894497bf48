apiVersion: apps/v1
kind: Deployment
metadata:
  name: vision-encoder
spec:
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: encoder
          env: [{name: CHIASM_DEVICE, value: cuda}]  # so that it fails, and does not crawl, with no driver
          resources:
            requests: {memory: 6Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
