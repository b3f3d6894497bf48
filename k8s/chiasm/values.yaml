# docs/deploy.md has examples. After adding a value here, run `make regenerate` to update the schema.

image:
  registry: ""  # the REGISTRY that `make images` was given, such as ghcr.io/acme
  tag: ""  # default: the chart's version. Encoders and decoders add -cpu or -cuda to it.
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

model: HuggingFaceTB/SmolVLM-256M-Instruct  # a Hugging Face name, or a folder under /models
revision: ""  # set a commit, since gateways skip replicas whose weights differ from their own
dtype: ""  # default: bfloat16 if the decoders have GPUs, otherwise float32
settings: {}  # flags of `chiasm serve` for every service, such as {max-pdf-pages: 500}
helmTest: true  # whether `helm test` chats with this model

# Several models, in place of `model` and `revision`. Each entry has a `name`, by which requests choose it, and a
# `model`. It may override `revision`, `dtype`, `settings`, `helmTest`, `encoder` and `decoder`.
models: []

# Added to gateways, encoders and decoders, in Kubernetes' own form.
env: []
volumes: []
volumeMounts: []

drainSeconds: 60  # how long a pod that is being deleted may go on with its requests
noSpareGpu: false  # stop an encoder or decoder before its replacement starts

auth:
  enabled: true  # require an API key
  existingSecret: ""  # a Secret whose CHIASM_API_KEY lists your NAME:KEY pairs. Default: one generated key.
hfTokenSecret: ""  # a Secret with HF_TOKEN, for gated models
# A Secret to use in place of the generated one, for tools such as Argo CD that render without the cluster.
# It needs API_KEY, CHIASM_SECRET, REDIS_PASSWORD and RAY_REDIS_PASSWORD, in letters and digits.
existingSecret: ""

files:  # users' uploads
  url: ""  # an object store, such as s3://bucket/chiasm, in place of the claim
  existingClaim: ""
  accessMode: ReadWriteOnce
  storageClass: ""
  size: 20Gi

storage:  # without a claim, each pod downloads the model and compiles its kernels for itself
  models:
    createClaim: false
    existingClaim: ""
    accessMode: ReadWriteMany  # ReadWriteOnce works on a cluster of one node
    storageClass: ""
    size: 100Gi
  kernels:
    createClaim: false
    existingClaim: ""
    accessMode: ReadWriteMany
    storageClass: ""
    size: 5Gi

gateway:
  replicas: 1  # more need files.url, or a ReadWriteMany claim
  serviceName: ""  # default: RELEASE-gateway
  allowedHosts: []  # more names under which a gateway with no API key answers
  videoDiskGiB: 8  # for temporary copies of videos. The pod requests 2 GiB more than this.
  envFrom: []  # such as the Secret with an object store's credentials
  serviceAccountName: ""
  resources:  # every service sizes its threads and its memory budgets from its limits
    requests: {cpu: "1", memory: 4Gi}
    limits: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  tolerations: []

encoder:
  enabled: true  # false for a text-only model
  minReplicas: 1
  maxReplicas: 8
  targetCpuPercent: 70  # of the CPU request, for the HorizontalPodAutoscaler
  targetTiles: 4  # waiting or running at each encoder, for KEDA
  gpu: false
  gpuResource: nvidia.com/gpu  # or a share of one: nvidia.com/mig-1g.10gb, nvidia.com/gpu.shared
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []

decoder:
  minReplicas: 1  # without KubeRay, the number of decoders
  maxReplicas: 4  # with KubeRay
  targetSequences: 16  # running or waiting at each decoder, with KubeRay
  gpu: false
  gpuResource: nvidia.com/gpu
  tensorParallelSize: 1  # a decoder's pod gets the product of these two as its number of GPUs
  pipelineParallelSize: 1
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 6Gi}
  nodeSelector: {}
  tolerations: []

redis:  # the cache of image embeddings, which takes two thirds of the memory limit
  image: docker.io/library/redis:8.2-alpine
  resources:
    requests: {cpu: 250m, memory: 2560Mi}
    limits: {memory: 3Gi}

kuberay:
  enabled: false  # run the decoders as a RayService, which scales them. Needs KubeRay 1.6 or later.
  storageClass: ""  # for the Redis that holds Ray's control store
  headResources:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 4Gi}

keda:
  enabled: false  # scale the encoders on their backlog of tiles, and not on CPU use
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090

monitoring:
  enabled: false  # a PodMonitor, alerts and a Grafana dashboard. Needs the Prometheus operator.
  namespace: monitoring  # Prometheus's, which the network policies let in
  labels: {}  # by which Prometheus selects them, such as {release: kube-prometheus-stack}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  paths: [/v1]  # /metrics needs no key, so do not publish /
  annotations:  # a proxy must not buffer streams, and must pass uploads as large as --max-video-bytes
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 1100m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"

networkPolicy:
  enabled: true
