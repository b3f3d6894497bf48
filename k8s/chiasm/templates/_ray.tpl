{{/* The decoders of one model as a RayService. Each template takes a dict of root, model and component. */}}

{{- define "chiasm.rayEnv" -}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO, value: "0"}  # a replica asks Ray for no GPU, and uses its pod's
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
# No request passes through Serve, so it can idle cheaply.
- {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.5"}
- {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
- {name: RAY_task_events_report_interval_ms, value: "0"}
# The `chiasm` command sets these for itself, but here Ray starts the process.
- {name: OMP_WAIT_POLICY, value: PASSIVE}
- {name: OPENBLAS_NUM_THREADS, value: "1"}
- {name: TRANSFORMERS_VERBOSITY, value: error}
- {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
{{- end }}

{{/* These ask Ray's node, which passes while the head is away. Serve itself replaces a replica that stalls. */}}
{{- define "chiasm.rayNodeProbes" -}}
startupProbe:
  httpGet: {path: /api/healthz, port: 52365}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /api/healthz, port: 52365}
  timeoutSeconds: 5
  failureThreshold: 12
{{- end }}

{{- define "chiasm.rayService" -}}
{{- $decoder := .model.decoder -}}
apiVersion: ray.io/v1
kind: RayService
metadata: {{- include "chiasm.metadata" . | nindent 2 }}
spec:
  excludeHeadPodFromServeSvc: true
  {{- if .root.Values.noSpareGpu }}
  upgradeStrategy: {type: None}
  {{- end }}
  serveConfigV2: |
    proxy_location: Disabled  # gateways call each replica's own port
    applications:
      - name: chiasm
        import_path: chiasm_decoder.deployment:cluster_application
        route_prefix: null
        deployments:
          - name: decoder
            # This has no effect here, but Serve warns if it is below the target.
            max_ongoing_requests: {{ max 256 $decoder.targetSequences }}
            autoscaling_config:
              min_replicas: {{ $decoder.minReplicas }}
              max_replicas: {{ $decoder.maxReplicas }}
              target_ongoing_requests: {{ $decoder.targetSequences }}
              upscale_delay_s: 30
              downscale_delay_s: 600
              policy:
                policy_function: chiasm_decoder.autoscaling:follow_tokens
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    gcsFaultToleranceOptions:
      redisAddress: {{ .root.Release.Name }}-ray-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ include "chiasm.secretName" .root }}, key: RAY_REDIS_PASSWORD}
    enableInTreeAutoscaling: true  # a worker pod for each replica that Serve wants
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      volumeMounts: [{name: tmp, mountPath: /tmp}]
    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-store-memory: "100000000"}
      template:
        metadata:
          labels: {{- include "chiasm.labels" (dict "root" .root "model" .model "component" "ray-head") | nindent 12 }}
        spec:
          {{- include "chiasm.podDefaults" .root | nindent 10 }}
          containers:
            - name: head
              {{- include "chiasm.image" . | nindent 14 }}
              {{- include "chiasm.containerSecurity" . | nindent 14 }}
              env:  # the head reads the parallel sizes, to give a replica's placement group its workers
                {{- include "chiasm.modelEnv" . | indent 16 }}
                {{- include "chiasm.rayEnv" . | nindent 16 }}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8002}  # KubeRay wants one, for a Service of the workers
              {{- include "chiasm.rayNodeProbes" . | nindent 14 }}
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
              resources: {{ toJson .root.Values.kuberay.headResources }}
              volumeMounts: [{name: tmp, mountPath: /tmp}]
          volumes: [{name: tmp, emptyDir: {}}]
    workerGroupSpecs:
      - groupName: decoders
        minReplicas: {{ $decoder.minReplicas }}
        maxReplicas: {{ $decoder.maxReplicas }}
        # A replica takes this one CPU, so a pod holds one replica, which uses all of the pod's cores.
        rayStartParams: {num-cpus: "1", object-store-memory: "100000000"}
        template: {{- include "chiasm.replicaPod" . | nindent 10 }}
{{- end }}
