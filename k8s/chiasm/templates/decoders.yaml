{{- range include "chiasm.models" . | fromJsonArray }}
{{- $context := dict "root" $ "model" . "component" "decoder" }}
---
{{ include (ternary "chiasm.rayService" "chiasm.replicaDeployment" $.Values.kuberay.enabled) $context }}
---
{{ include "chiasm.replicaService" $context }}
---
{{ include "chiasm.disruptionBudget" $context }}
{{- end }}
