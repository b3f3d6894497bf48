{{/* Unless it says otherwise, a template here takes a dict of `root`, `component` and, for a model's pods, `model`. */}}

{{/* Labels that also serve as selectors. app.kubernetes.io/name is left for KubeRay to set on its pods. */}}
{{- define "chiasm.labels" -}}
app.kubernetes.io/part-of: chiasm
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .model }}
chiasm/model: {{ quote .name }}
{{- end }}
{{- end }}

{{- define "chiasm.name" -}}
{{ if .model }}{{ .model.prefix }}{{ else }}{{ .root.Release.Name }}{{ end }}-{{ .component }}
{{- end }}

{{- define "chiasm.metadata" -}}
name: {{ include "chiasm.name" . }}
labels: {{- include "chiasm.labels" . | nindent 2 }}
{{- end }}

{{/* These four take the root context. */}}
{{- define "chiasm.gatewayService" -}}
{{ .Values.gateway.serviceName | default (printf "%s-gateway" .Release.Name) }}
{{- end }}

{{- define "chiasm.secretName" -}}
{{ .Values.existingSecret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{- define "chiasm.apiKeyEnv" -}}
{{- if and .Values.auth.enabled .Values.auth.existingSecret }}
- name: CHIASM_API_KEY
  valueFrom: {secretKeyRef: {name: {{ .Values.auth.existingSecret }}, key: CHIASM_API_KEY}}
{{- else if .Values.auth.enabled }}
- name: API_KEY
  valueFrom: {secretKeyRef: {name: {{ include "chiasm.secretName" . }}, key: API_KEY}}
- name: CHIASM_API_KEY  # uploads belong to the key's name, so they outlive a change of the key
  value: default:$(API_KEY)
{{- end }}
{{- end }}

{{- define "chiasm.commonEnv" -}}
{{- range list "CHIASM_SECRET" "REDIS_PASSWORD" }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ include "chiasm.secretName" $ }}, key: {{ . }}}}
{{- end }}
- name: CHIASM_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ .Release.Name }}-redis:6379
{{- with .Values.hfTokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ . }}, key: HF_TOKEN}}
{{- end }}
- name: CHIASM_DIGEST_CACHE  # on the volume that pods share, so that only the first hashes a folder of weights
  value: /models/.digests
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "chiasm.image" -}}
{{- $image := .root.Values.image }}
{{- $name := printf "chiasm-%s:%s" .component ($image.tag | default .root.Chart.AppVersion) }}
{{- if .model }}
  {{- $name = printf "%s-%s" $name (ternary "cuda" "cpu" (get .model .component).gpu) }}
{{- end -}}
image: {{ with $image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ $name }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* What every pod has. With the next template, it meets the restricted Pod Security level. Takes the root context. */}}
{{- define "chiasm.podDefaults" -}}
enableServiceLinks: false  # a Service named chiasm would set CHIASM_PORT
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "chiasm.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The volume source for `storage.NAME`. Takes root and name. */}}
{{- define "chiasm.storageSource" -}}
{{- $storage := get .root.Values.storage .name }}
{{- if or $storage.existingClaim $storage.createClaim -}}
persistentVolumeClaim: {claimName: {{ $storage.existingClaim | default (printf "%s-%s" .root.Release.Name .name) }}}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}

{{- define "chiasm.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "chiasm.metadata" . | nindent 2 }}
spec:
  {{- if and (eq .component "decoder") .root.Values.kuberay.enabled }}
  minAvailable: 1  # maxUnavailable needs an owner with a scale subresource, and a RayCluster has none
  {{- else }}
  maxUnavailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "chiasm.labels" . | nindent 6 }}
{{- end }}

{{/* Takes whether a new pod may start before the old one has stopped. */}}
{{- define "chiasm.strategy" -}}
strategy:
  rollingUpdate: {maxSurge: {{ ternary 1 0 . }}, maxUnavailable: {{ ternary 0 1 . }}}
{{- end }}
