apiVersion: ray.io/v1
kind: RayService
metadata:
  name: decoder
spec:
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: Disabled  # gateways call each replica's own port
    applications:
      - name: chiasm
        import_path: chiasm_decoder.deployment:cluster_application
        route_prefix: null
        deployments:
          - name: decoder
            max_ongoing_requests: 256  # has no effect here, but Serve warns if it is below the target
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 16  # sequences, running or waiting, for each decoder
              upscale_delay_s: 30
              downscale_delay_s: 600
              policy:
                policy_function: chiasm_decoder.autoscaling:follow_tokens
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    gcsFaultToleranceOptions:
      redisAddress: ray-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: chiasm-ray-redis, key: password, optional: true}
    enableInTreeAutoscaling: true  # a worker pod for each replica that Serve wants
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts: [{name: tmp, mountPath: /tmp}]
    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-store-memory: "100000000"}
      template:
        metadata:
          labels: {app.kubernetes.io/component: ray-head}
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: chiasm-decoder
              envFrom:
                - configMapRef: {name: chiasm}
                - configMapRef: {name: ray}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8002}  # KubeRay wants one, for a Service of the workers
              startupProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 2
                timeoutSeconds: 5
                failureThreshold: 150
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
              livenessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 12
              resources:
                requests: {cpu: 500m, memory: 3Gi}
                limits: {memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts: [{name: tmp, mountPath: /tmp}]
          volumes: [{name: tmp, emptyDir: {}}]
    workerGroupSpecs:
      - groupName: decoders
        minReplicas: 1
        maxReplicas: 4  # no fewer than max_replicas above
        # A replica takes this one CPU, so a pod holds one replica, which uses all of the pod's cores.
        rayStartParams: {num-cpus: "1", object-store-memory: "100000000"}
        template:
          metadata:
            labels: {app.kubernetes.io/component: decoder}
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 10001
              runAsGroup: 10001
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            terminationGracePeriodSeconds: 90
            containers:
              - name: decoder
                image: chiasm-decoder
                envFrom:
                  - configMapRef: {name: chiasm}
                  - configMapRef: {name: ray}
                  - secretRef: {name: chiasm-internal, optional: true}
                env:
                  - {name: CHIASM_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                  # How long it goes on serving with no head.
                  - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}
                ports: [{name: http, containerPort: 8002}]
                startupProbe:
                  httpGet: {path: /api/healthz, port: 52365}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 150
                # KubeRay's own would ask Serve's proxy, which is off. This one needs no head.
                readinessProbe:
                  httpGet: {path: /ready, port: http}
                  timeoutSeconds: 5
                # Ray's node, which passes while the head is away. Serve replaces a replica that stalls.
                livenessProbe:
                  httpGet: {path: /api/healthz, port: 52365}
                  timeoutSeconds: 5
                  failureThreshold: 12
                lifecycle:
                  preStop:
                    exec: {command: [python, -m, chiasm_decoder.drain]}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 6Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: tmp, mountPath: /tmp}
                  - {name: kernels, mountPath: /cache}  # compiled kernels outlive the pod
                  - {name: models, mountPath: /models}
            volumes:
              - {name: tmp, emptyDir: {}}
              - {name: models, persistentVolumeClaim: {claimName: models}}
              - {name: kernels, persistentVolumeClaim: {claimName: kernels}}
---
apiVersion: v1
kind: Service
metadata:
  name: llm-decoder
spec:  # in an upgrade this covers the old Ray cluster's workers and the new one's
  clusterIP: None
  publishNotReadyAddresses: true  # gateways probe each address themselves
  selector: {app.kubernetes.io/component: decoder}
  ports: [{name: http, port: 8002}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llm-decoder
spec:
  minAvailable: 1  # maxUnavailable needs an owner with a scale subresource, and a RayCluster has none
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: decoder}
