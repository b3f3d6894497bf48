# docker compose up --build --wait. Any CHIASM_* setting can go in .env. See docs/deploy.md.
name: chiasm

x-locked: &locked
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *locked
  init: true
  pull_policy: build
  env_file: [{path: .env, required: false}]
  volumes: ["models:/models", "cache:/cache"]
  stop_grace_period: 75s  # longer than --drain-seconds

x-environment: &environment
  CHIASM_MODEL: ${CHIASM_MODEL:-}
  CHIASM_DTYPE: ${CHIASM_DTYPE:-float32}  # not auto, so that it stays the same on every machine
  CHIASM_HOST: 0.0.0.0
  CHIASM_REDIS_URL: redis://redis:6379
  HF_TOKEN: ${HF_TOKEN:-}

x-healthcheck: &healthcheck
  # The images have this check too, but podman drops it from those that it builds in its default format.
  test: [CMD, healthcheck]
  interval: 10s
  timeout: 5s
  start_period: 30m  # the first start downloads the model

services:
  gateway:
    <<: *service
    image: chiasm-gateway:0.1.0
    build: {context: ., dockerfile: gateway/Dockerfile}
    environment:
      <<: *environment
      CHIASM_PORT: 8000
      CHIASM_API_KEY: ${CHIASM_API_KEY:-}
      CHIASM_ALLOWED_HOSTS: gateway ${CHIASM_ALLOWED_HOSTS:-}  # other containers call it by its service's name
      # Compose's DNS gives each name one address for each container.
      CHIASM_ENCODER_URLS: http://vision-encoder:8001
      CHIASM_DECODER_URLS: http://llm-decoder:8002
      CHIASM_FILES_URL: ${CHIASM_FILES_URL:-/files}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    volumes: ["models:/models", "gateway-cache:/cache", "files:/files"]
    mem_limit: ${GATEWAY_MEMORY:-8g}  # it sizes its memory budgets from this
    healthcheck: *healthcheck
    depends_on: [vision-encoder, llm-decoder]  # so that it stops first, while they finish its streams

  vision-encoder:
    <<: *service
    image: chiasm-encoder:0.1.0-cpu
    build: {context: ., dockerfile: services/vision_encoder/Dockerfile}
    environment:
      <<: *environment
      CHIASM_PORT: 8001
    healthcheck: *healthcheck
    depends_on: [redis]

  llm-decoder:
    <<: *service
    image: chiasm-decoder:0.1.0-cpu
    build: {context: ., dockerfile: services/llm_decoder/Dockerfile}
    environment:
      <<: *environment
      CHIASM_PORT: 8002
    shm_size: 256m  # Ray's object store
    healthcheck: *healthcheck
    depends_on: [redis]

  redis:
    <<: *locked
    image: docker.io/library/redis:8.2-alpine
    user: redis
    command: redis-server --protected-mode no --save "" --maxmemory ${REDIS_MEMORY:-1gb} --maxmemory-policy allkeys-lru
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 10s

  prometheus:
    <<: *locked
    profiles: [monitoring]
    image: docker.io/prom/prometheus:v3.5.0
    command: [--config.file=/monitoring/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/monitoring/prometheus.yml:ro
      - ./k8s/chiasm/files/alerts.yaml:/monitoring/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *locked
    profiles: [monitoring]
    image: docker.io/grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/chiasm.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/chiasm.yaml:ro
      - ./monitoring/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/chiasm.yaml:ro
      - ./k8s/chiasm/files/dashboard.json:/dashboards/chiasm.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

volumes:
  models:
  # Compiled kernels, which Docker's tmpfs would refuse to run. Encoders and decoders load code from here,
  # so the gateway, which parses untrusted files, must not mount it.
  cache:
  gateway-cache:  # the gateway's temporary files
  files:
  prometheus:
  grafana:
