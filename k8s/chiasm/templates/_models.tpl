{{/*
The models as a JSON list, each complete with the top-level values that it does not override.
`prefix` begins the names of a model's objects.
*/}}
{{- define "chiasm.models" -}}
{{- $defaults := pick .Values "dtype" "settings" "helmTest" "encoder" "decoder" }}
{{- $single := dict "name" "default" "model" .Values.model "revision" .Values.revision }}
{{- $models := list }}
{{- range .Values.models | default (list $single) }}
  {{- $model := mergeOverwrite (deepCopy $defaults) (deepCopy .) }}
  {{- $prefix := ternary $.Release.Name (printf "%s-%s" $.Release.Name .name) (empty $.Values.models) }}
  {{- $_ := set $model "prefix" $prefix }}
  {{- $_ = set $model "ownSettings" (.settings | default dict) }}
  {{- /* Not `auto` by default, which may differ between nodes, while a gateway uses replicas of one precision only. */}}
  {{- $_ = set $model "dtype" ($model.dtype | default (ternary "bfloat16" "float32" $model.decoder.gpu)) }}
  {{- $models = append $models $model }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* A dict of flags as CHIASM_* variables. */}}
{{- define "chiasm.settingsEnv" -}}
{{- range $flag, $value := . }}
- name: CHIASM_{{ $flag | replace "-" "_" | upper }}
  {{- if kindIs "string" $value }}
  value: {{ quote $value }}
  {{- else if kindIs "slice" $value }}
  value: {{ join " " $value | quote }}
  {{- else }}
  value: {{ toJson $value | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The variables that tell an encoder, a decoder or Ray's head what to serve. Takes root, model and component. */}}
{{- define "chiasm.modelEnv" -}}
{{- $service := ternary .model.encoder .model.decoder (eq .component "encoder") }}
{{- $flags := pick .model "model" "revision" "dtype" }}
{{- /* Named, so that a pod with no GPU driver fails and does not fall back to its CPU. */}}
{{- $_ := set $flags "device" (ternary "cuda" "cpu" $service.gpu) }}
{{- $_ = set $flags "drain-seconds" .root.Values.drainSeconds }}
{{- if ne .component "encoder" }}
  {{- $_ = set $flags "tensor-parallel-size" $service.tensorParallelSize }}
  {{- $_ = set $flags "pipeline-parallel-size" $service.pipelineParallelSize }}
{{- end }}
{{- include "chiasm.settingsEnv" (merge $flags .model.settings) }}
{{- end }}

{{/* The variables that tell a gateway what it serves, and where each model's replicas are. */}}
{{- define "chiasm.gatewayModelsEnv" -}}
{{- $entries := list }}
{{- range include "chiasm.models" . | fromJsonArray }}
  {{- $entry := dict "model" .model "decoder-urls" (list (printf "http://%s-decoder:8002" .prefix)) }}
  {{- if .encoder.enabled }}
    {{- $_ := set $entry "encoder-urls" (list (printf "http://%s-encoder:8001" .prefix)) }}
  {{- end }}
  {{- with .revision }}{{ $_ := set $entry "revision" . }}{{ end }}
  {{- if $.Values.models }}
    {{- $entry = merge $entry .ownSettings (dict "served-model-name" (list .name)) }}
  {{- end }}
  {{- $entries = append $entries $entry }}
{{- end }}
{{- if .Values.models }}
- name: CHIASM_MODELS
  value: {{ toJson $entries | quote }}
{{- else }}
{{- include "chiasm.settingsEnv" (first $entries) }}
{{- end }}
{{- end }}
