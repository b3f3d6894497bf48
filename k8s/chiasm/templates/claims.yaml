{{- $files := merge (dict "createClaim" (empty .Values.files.url)) .Values.files }}
{{- range $name, $claim := merge (dict "files" $files) .Values.storage }}
{{- if and $claim.createClaim (not $claim.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" $name) | nindent 2 }}
  {{- if ne $name "kernels" }}
  annotations:  # it may hold the only copy of uploads or weights, so no uninstall or upgrade deletes it
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  accessModes: [{{ $claim.accessMode }}]
  {{- with $claim.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ $claim.size }}}}
{{- end }}
{{- end }}
