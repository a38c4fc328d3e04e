{{/* A template that is about one workload takes its entry of sdcp.workloads, with Values and
Release added to it. */}}

{{- define "sdcp.selector" -}}
app.kubernetes.io/name: sdcp
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- with .component }}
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
