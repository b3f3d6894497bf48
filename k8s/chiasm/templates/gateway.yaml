{{- $context := dict "root" . "component" "gateway" }}
{{- $gateway := .Values.gateway }}
{{- $files := .Values.files }}
{{- $service := include "chiasm.gatewayService" . }}

{{- $accessModes := list $files.accessMode }}
{{- if $files.existingClaim }}
  {{- with lookup "v1" "PersistentVolumeClaim" .Release.Namespace $files.existingClaim }}
    {{- $accessModes = .spec.accessModes }}
  {{- end }}
{{- end }}
{{- $filesAreShared := or (not (empty $files.url)) (has "ReadWriteMany" $accessModes) }}
{{- if and (gt (int $gateway.replicas) 1) (not $filesAreShared) }}
  {{- fail "Several gateways must share their uploads. Set files.url to an object store, or use a claim whose files.accessMode is ReadWriteMany." }}
{{- end }}

{{- $inNamespace := printf "%s.%s" $service .Release.Namespace }}
{{- $hosts := list $service $inNamespace (printf "%s.svc" $inNamespace) (printf "%s.svc.cluster.local" $inNamespace) }}
{{- $hosts = concat $hosts $gateway.allowedHosts (ternary (list .Values.ingress.host) list .Values.ingress.enabled) }}
{{- $flags := dict "allowed-hosts" $hosts "files-url" ($files.url | default "/files") "drain-seconds" .Values.drainSeconds }}
{{- $_ := set $flags "video-disk-bytes" (printf "%dGiB" (int $gateway.videoDiskGiB)) }}
{{- $disk := dict "requests" (dict "ephemeral-storage" (printf "%dGi" (add $gateway.videoDiskGiB 2))) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "chiasm.metadata" $context | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  {{- /* A new pod on another node cannot mount a ReadWriteOnce claim until the old one has stopped. */}}
  {{- include "chiasm.strategy" $filesAreShared | nindent 2 }}
  selector:
    matchLabels: {{- include "chiasm.labels" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "chiasm.labels" $context | nindent 8 }}
    spec:
      {{- include "chiasm.podDefaults" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- with $gateway.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "chiasm.labels" $context | nindent 14 }}
      containers:
        - name: gateway
          {{- include "chiasm.image" $context | nindent 10 }}
          {{- include "chiasm.containerSecurity" . | nindent 10 }}
          envFrom: {{ toJson $gateway.envFrom }}
          env:
            {{- include "chiasm.gatewayModelsEnv" . | indent 12 }}
            {{- include "chiasm.settingsEnv" (merge $flags .Values.settings) | indent 12 }}
            {{- include "chiasm.apiKeyEnv" . | indent 12 }}
            {{- include "chiasm.commonEnv" . | indent 12 }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          # Not /ready, which fails on every gateway at once when the decoders are out. A gateway that
          # stays in its Service holds requests for them, and then says what is wrong.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # it stops listening on SIGTERM, so the Service must have dropped it by then
              sleep: {seconds: 10}
          resources: {{ merge (deepCopy $gateway.resources) $disk | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            - {name: models, mountPath: /models}
            {{- if not $files.url }}
            - {name: files, mountPath: /files}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        # Never the kernels claim. Encoders and decoders run code from it, and a gateway parses untrusted files.
        - {name: cache, emptyDir: {}}
        - name: models
          {{ include "chiasm.storageSource" (dict "root" . "name" "models") }}
        {{- if not $files.url }}
        - name: files
          persistentVolumeClaim: {claimName: {{ $files.existingClaim | default (printf "%s-files" .Release.Name) }}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  labels: {{- include "chiasm.labels" $context | nindent 4 }}
spec:
  selector: {{- include "chiasm.labels" $context | nindent 4 }}
  ports: [{name: http, port: 8000}]
---
{{ include "chiasm.disruptionBudget" $context }}
