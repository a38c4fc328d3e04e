{{/* A role's TOML file. It leaves out the numbers of verifiers and drafters, so that scaling
those restarts nothing. What differs between pods is in their variables. */}}
{{- define "sdcp.settings" -}}
{{- $file := dict "version" 1 "name" (printf "%s_%s" .Release.Namespace .Release.Name) }}
{{- if ne .role "operator" }}
  {{- $_ := set $file "listen" (eq .role "frontend" | ternary "0.0.0.0:8080" "0.0.0.0:9443") }}
  {{- $_ := set $file "metrics" "0.0.0.0:9090" }}
{{- end }}

{{- if ne .role "cache" }}
  {{- range $listed := list "router" "cache" }}
    {{- $uris := list }}
    {{- range until (int (get $.Values $listed).replicas) }}
      {{- $host := printf "%s-%s-%d.%s" $.Release.Name $listed . (include "sdcp.domain" $) }}
      {{- $uris = append $uris (printf "https://%s:9443" $host) }}
    {{- end }}
    {{- $_ := set $file (printf "%ss" $listed) $uris }}
  {{- end }}
{{- else if .Values.store.location }}
  {{- $store := dict }}
  {{- with .Values.store.endpoint }}{{ $_ := set $store "endpoint" . }}{{ end }}
  {{- if .Values.store.caSecret }}{{ $_ := set $store "ca" "/store-ca/ca.crt" }}{{ end }}
  {{- $_ := set $file "store" $store }}
{{- end }}

{{- if has .role (list "router" "verifier") }}
  {{- $tls := dict "ca" "/etcd/ca.crt" "cert" "/etcd/tls.crt" "key" "/etcd/tls.key" }}
  {{- $_ := set $file "etcd" (dict "endpoints" .Values.etcd.endpoints "tls" $tls) }}
{{- end }}

{{- if .own.triton }}
  {{- $_ := set $file "triton" (dict "address" "127.0.0.1:8001") }}
{{- end }}

{{- if has .role (list "frontend" "operator") }}
  {{- $api := dict "model" "/models/target/1/tokenizer" "name" .Values.api.name }}
  {{- range $id, $model := .Values.models.extra }}
    {{- with $model.name }}
      {{- $folder := printf "%s/extra/%s/target/1/tokenizer" (empty $model.volume | ternary "/models" "") $id }}
      {{- $_ := set $api "models" (append ($api.models | default list) (merge (dict "model" $folder "name" .) ($model.api | default dict))) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $file "api" $api }}
  {{- with .Values.shards }}{{ $_ := set $file "shards" . }}{{ end }}
{{- end }}

{{- if eq .role "frontend" }}
  {{- with .Values.drainingShards }}{{ $_ := set $file "draining_shards" . }}{{ end }}
  {{- $api := $file.api }}
  {{- if .Values.api.allowUnauthenticated }}
    {{- $_ := set $api "allow_unauthenticated" true }}
    {{- $_ := set $api "allowed_hosts" (list (printf "%s-api.%s" .Release.Name .Release.Namespace)) }}
  {{- else }}
    {{- $_ := set $api "keys_file" "/api-keys/keys.txt" }}
  {{- end }}
  {{- if .Values.api.tlsSecret }}
    {{- $_ := set $api "tls" (dict "cert" "/api-tls/tls.crt" "key" "/api-tls/tls.key") }}
  {{- end }}
{{- end }}

{{- mergeOverwrite $file (deepCopy .Values.settings) | toToml }}
{{- end }}

{{/* The role's Secrets, by the folder where each is mounted. */}}
{{- define "sdcp.secrets" -}}
{{- if not .Values.certificates.issuer.name }}
tls: {{ .Release.Name }}-{{ .component }}-tls
{{- end }}
{{- if has .role (list "router" "verifier") }}
etcd: {{ .Values.etcd.tlsSecret | quote }}
{{- end }}
{{- if and (eq .role "cache") .Values.store.caSecret }}
store-ca: {{ .Values.store.caSecret | quote }}
{{- end }}
{{- if and (eq .role "frontend") (not .Values.api.allowUnauthenticated) }}
api-keys: {{ required "Set api.keysSecret, or api.allowUnauthenticated." .Values.api.keysSecret | quote }}
{{- end }}
{{- if and (eq .role "frontend") .Values.api.tlsSecret }}
api-tls: {{ .Values.api.tlsSecret | quote }}
{{- end }}
{{- end }}
