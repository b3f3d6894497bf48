{{- $models := dict }}
{{- range include "chiasm.models" . | fromJsonArray }}
  {{- if .helmTest }}
    {{- $names := get .ownSettings "served-model-name" | default (ternary "" .name (empty $.Values.models)) }}
    {{- $_ := set $models (join " " $names | replace "," " " | splitList " " | first) .encoder.enabled }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" (dict "root" . "component" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "chiasm.podDefaults" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: ask
      {{- include "chiasm.image" (dict "root" . "component" "gateway") | nindent 6 }}
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/ask.py" | toJson }}]
      env:
        - {name: GATEWAY_URL, value: "http://{{ include "chiasm.gatewayService" . }}:8000"}
        - {name: MODELS, value: {{ toJson $models | quote }}}
        {{- include "chiasm.apiKeyEnv" . | indent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
