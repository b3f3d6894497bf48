{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "chiasm.metadata" (dict "root" $ "component" "gateway") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ required "An ingress needs ingress.host." .host | quote }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "chiasm.gatewayService" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
