{{- define "sdcp.restrictions" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "sdcp.gateway" -}}
{{- $frontend := eq .role "frontend" }}
{{- $operator := eq .role "operator" }}
{{- $sharedName := get (dict "frontend" "api" "operator" "operator") .role }}
{{- $host := printf "%s.%s" ($sharedName | default "$(POD_NAME)") (include "sdcp.domain" .) }}
{{- /* The names that `sdcp certs` gives its files, or those that cert-manager does. */}}
{{- $stem := printf "%s-%s-9443" .role $host }}
{{- $files := dict "CA" "ca.pem" "CERT" (print $stem ".pem") "KEY" (print $stem ".key") }}
{{- if .Values.certificates.issuer.name }}
{{- $files = dict "CA" "ca.crt" "CERT" "tls.crt" "KEY" "tls.key" }}
{{- end -}}
name: gateway
image: {{ .Values.images.gateway | quote }}
{{- if $operator }}
command: [sleep, infinity]  # for `kubectl exec`
{{- else }}
args: [serve, {{ .role }}, --config, /config/sdcp.toml]
{{- end }}
{{ include "sdcp.restrictions" . }}
resources: {{ toJson .own.resources }}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  {{- if not $sharedName }}
  - name: SDCP_URI
    value: https://{{ $host }}:9443
  {{- end }}
  {{- range $setting, $file := $files }}
  - name: SDCP_TLS__{{ $setting }}
    value: /tls/{{ $file }}
  {{- end }}
{{- if eq .role "cache" }}
  {{- /* A cache deletes what is in its location to keep its budget, so no two share one. */}}
  - name: SDCP_STORE__LOCATION
    value: {{ printf "%s/$(POD_NAME)" (.Values.store.location | default "/tmp" | trimSuffix "/") | quote }}
  - name: SDCP_STORE__ANSWERS
    value: {{ .Values.store.location | default "/answers" | quote }}
{{- with .Values.store.credentialsSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}
{{- if not $operator }}
ports:
  - {{ $frontend | ternary "{name: api, containerPort: 8080}" "{name: sdcp, containerPort: 9443}" }}
  - {name: metrics, containerPort: 9090}
startupProbe:
  httpGet: {path: /live, port: metrics}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /live, port: metrics}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /ready, port: metrics}
  periodSeconds: 3
  timeoutSeconds: 3
{{- end }}
{{- if $frontend }}
{{- /* A front end stops listening at SIGTERM, so first let the Service forget it. */}}
lifecycle:
  preStop: {exec: {command: [sleep, "5"]}}
{{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: config, mountPath: /config, readOnly: true}
  {{- if and (eq .role "cache") (not .Values.store.location) }}
  - {name: answers, mountPath: /answers}
  {{- end }}
  {{- /* Whole folders are mounted, because a file that is mounted by subPath never changes. */}}
  {{- range include "sdcp.secrets" . | fromYaml | keys | concat (list "tls") | uniq | sortAlpha }}
  - {name: {{ . }}, mountPath: /{{ . }}, readOnly: true}
  {{- end }}
  {{- if or $frontend $operator }}
  {{- range $folder, $volume := include "sdcp.repositories" . | fromJson }}
  - {name: {{ $volume.name }}, mountPath: {{ $folder }}, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}

{{/* As a sidecar, Triton is ready before its gateway starts, and is stopped only after the drain. */}}
{{- define "sdcp.triton" -}}
{{- $triton := .own.triton }}
{{- $model := eq .role "verifier" | ternary "target" "draft" -}}
name: triton
restartPolicy: Always
image: {{ $triton.image | default .Values.images.triton | quote }}
args: [serve-model, {{ $model }}]
{{ include "sdcp.restrictions" . }}
resources: {{ toJson $triton.resources }}
env:
  - name: MODEL_MEMORY_MB
    valueFrom: {resourceFieldRef: {resource: requests.memory, divisor: 1Mi}}
{{- if not (toJson $triton.resources | contains "nvidia.com/") }}
{{- /* NVIDIA's image would otherwise see the GPUs of other pods. */}}
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}
startupProbe:
  exec: {command: [probe-model, {{ $model }}]}
  periodSeconds: 5
  timeoutSeconds: 65
  failureThreshold: {{ div $triton.loadSeconds 5 }}
livenessProbe:
  exec: {command: [probe-model, {{ $model }}]}
  timeoutSeconds: 65
  failureThreshold: 2
volumeMounts:
  {{- if and .model (not (get .Values.models.extra .model).volume) }}
  - {name: models, mountPath: /models, subPath: extra/{{ .model }}, readOnly: true}
  {{- else }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  - {name: triton-tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
{{- end }}
