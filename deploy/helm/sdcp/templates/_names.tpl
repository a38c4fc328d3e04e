{{/* A template that is about one role takes the chart's context with `role` added to it. */}}

{{- define "sdcp.roles" -}}
frontend router cache verifier drafter
{{- end }}

{{- define "sdcp.selector" -}}
app.kubernetes.io/name: sdcp
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "sdcp.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sdcp.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What follows a pod's name in its host name. deploy/helm/make-secrets spells it too. */}}
{{- define "sdcp.domain" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}
