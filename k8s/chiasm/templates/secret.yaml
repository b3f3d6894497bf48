{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "chiasm.secretName" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "chiasm.metadata" (dict "root" . "component" "secrets") | nindent 2 }}
data:  # generated at the first install, and read back from the cluster at each upgrade
  {{- range list "API_KEY" "CHIASM_SECRET" "REDIS_PASSWORD" "RAY_REDIS_PASSWORD" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
