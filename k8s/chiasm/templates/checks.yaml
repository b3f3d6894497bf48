{{- /* Refuses combinations of values that the schema cannot. Renders nothing. */}}
{{- $names := list }}
{{- range include "chiasm.models" . | fromJsonArray }}
  {{- if has .name $names }}
    {{- fail (printf "Two entries of `models` are named %s." .name) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- /* KubeRay allows 47 characters in a RayService's name, which ends in -decoder. */}}
  {{- if gt (len .prefix) 39 }}
    {{- fail (printf "%s is longer than 39 characters. Shorten the name of the release or of the model." .prefix) }}
  {{- end }}
  {{- if gt .encoder.minReplicas .encoder.maxReplicas }}
    {{- fail "encoder.minReplicas is above encoder.maxReplicas." }}
  {{- end }}
  {{- if and $.Values.kuberay.enabled (gt .decoder.minReplicas .decoder.maxReplicas) }}
    {{- fail "decoder.minReplicas is above decoder.maxReplicas." }}
  {{- end }}
{{- end }}
{{- $kernels := include "chiasm.storageSource" (dict "root" . "name" "kernels") }}
{{- $models := include "chiasm.storageSource" (dict "root" . "name" "models") }}
{{- $claim := .Values.storage.kernels.existingClaim }}
{{- if and $claim (or (eq $kernels $models) (eq $claim .Values.files.existingClaim)) }}
  {{- fail "storage.kernels needs a claim of its own. Encoders and decoders run code from it, so gateways must not mount it." }}
{{- end }}
