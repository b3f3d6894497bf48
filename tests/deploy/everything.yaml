# Turns on every feature of the chart. Use it after values-gpu.yaml.
image: {registry: registry.example/team, pullSecrets: [registry]}
settings: {max-pixels: 100000000, allowed-origins: ["https://app.example"], kernels: false}
models:
  - name: chat
    model: Qwen/Qwen3-VL-32B-Instruct
    revision: abc123
    settings: {max-model-len: 32768, mm-processor-kwargs: {max_pixels: 1000000}}
    encoder:
      gpuResource: nvidia.com/mig-1g.10gb
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
    decoder: {tensorParallelSize: 2, pipelineParallelSize: 2}
  - name: small
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    encoder: {enabled: false}
    decoder: {gpu: false}
env: [{name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318"}]
volumes: [{name: adapters, persistentVolumeClaim: {claimName: adapters}}]
volumeMounts: [{name: adapters, mountPath: /adapters, readOnly: true}]
noSpareGpu: true
auth: {existingSecret: keys}
hfTokenSecret: hugging-face
files: {url: "s3://bucket/chiasm"}
storage:
  models: {createClaim: true, storageClass: nfs}
  kernels: {createClaim: true}
gateway:
  replicas: 2
  envFrom: [{secretRef: {name: bucket}}]
kuberay: {enabled: true}
keda: {enabled: true}
monitoring: {enabled: true, labels: {release: prometheus}}
ingress: {enabled: true, host: chiasm.example, className: nginx, tlsSecret: certificate}
