{{- define "sdcp.pod" -}}
{{- $own := .own -}}
{{- /* After `helm upgrade --reuse-values` from an earlier chart, finish_s is missing. */ -}}
{{- $finish_s := dig "finish_s" 600 .Values.settings.timing -}}
{{- $grace_s := eq .role "frontend" | ternary (add (ceil $finish_s) 30) (add (ceil .Values.settings.timing.drain_s) 15) -}}
metadata:
  labels: {{- include "sdcp.selector" . | nindent 4 }}
  annotations:
    checksum/settings: {{ include "sdcp.settings" . | sha256sum | quote }}
    {{- if eq .role "frontend" }}
    checksum/verifiers: {{ include "sdcp.namedTritons" . | sha256sum | quote }}
    {{- end }}
    {{- with $own.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # A Service named sdcp would otherwise put SDCP_* variables among the settings.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ eq .role "operator" | ternary 1 $grace_s }}
  securityContext: {{ toJson .Values.podSecurityContext }}
  {{- with .Values.images.pullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- range $field, $value := omit $own "replicas" "maxUnavailable" "resources" "triton" "podAnnotations" }}
  {{ $field }}: {{ toJson $value }}
  {{- end }}
  {{- if not (hasKey $own "topologySpreadConstraints") }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "sdcp.selector" . | nindent 10 }}
  {{- end }}
  {{- if $own.triton }}
  initContainers:
    - {{ include "sdcp.triton" . | indent 6 | trim }}
  {{- end }}
  containers:
    - {{ include "sdcp.gateway" . | indent 6 | trim }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: config, configMap: {name: {{ .Release.Name }}-{{ .component }}}}
    {{- range $name, $secret := include "sdcp.secrets" . | fromYaml }}
    - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}  # 0440
    {{- end }}
    {{- if .Values.certificates.issuer.name }}
    - {{ include "sdcp.issuedCertificate" . | indent 6 | trim }}
    {{- end }}
    {{- range include "sdcp.repositories" . | fromJson }}
    - {{ toJson . }}
    {{- end }}
    {{- with $own.triton }}
    - {name: triton-tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .sharedMemory }}}}
    {{- end }}
{{- end }}

{{/* The pods of a StatefulSet share one template, so Certificate resources would need a volume
for each of them, and scaling would restart them all. The driver fills in the pod's name. */}}
{{- define "sdcp.issuedCertificate" -}}
{{- $host := printf "${POD_NAME}.%s" (include "sdcp.domain" .) -}}
name: tls
csi:
  driver: csi.cert-manager.io
  readOnly: true
  volumeAttributes:
    {{- range $field, $value := .Values.certificates.issuer }}
    csi.cert-manager.io/issuer-{{ $field }}: {{ quote $value }}
    {{- end }}
    csi.cert-manager.io/duration: {{ quote .Values.certificates.duration }}
    csi.cert-manager.io/organizationalunits: {{ .role }}
    csi.cert-manager.io/uri-sans: https://{{ $host }}:9443
    csi.cert-manager.io/dns-names: {{ $host }}
    csi.cert-manager.io/key-usages: digital signature,key encipherment,server auth,client auth
    csi.cert-manager.io/key-encoding: PKCS8
    {{- with .Values.podSecurityContext.fsGroup }}
    csi.cert-manager.io/fs-group: {{ int . | quote }}
    {{- end }}
{{- end }}
