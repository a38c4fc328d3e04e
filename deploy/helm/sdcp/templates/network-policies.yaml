{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $ours := dict "podSelector" (dict "matchLabels" (include "sdcp.selector" . | fromYaml)) }}
{{- range include "sdcp.workloads" . | fromJsonArray }}
{{- with set (set . "Values" $.Values) "Release" $.Release }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-{{ .component }}
  {{- include "sdcp.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sdcp.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with no peers admits everyone, so it is left out. */}}
  {{- $ingress := list }}
  {{- $peers := dict "9443" (prepend $policy.operatorsFrom $ours) }}
  {{- if eq .role "frontend" }}{{ $peers = dict "8080" $policy.apiFrom }}{{ end }}
  {{- range $port, $from := set $peers "9090" $policy.metricsFrom }}
    {{- if $from }}
      {{- $ingress = append $ingress (dict "from" $from "ports" (list (dict "port" (int $port)))) }}
    {{- end }}
  {{- end }}
  {{- if eq .role "operator" }}{{ $ingress = list }}{{ end }}
  ingress: {{- toYaml $ingress | nindent 4 }}
  egress:
    - to: [{{ toJson $ours }}]
      ports: [{port: 9443}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- /* A policy cannot name a host, so etcd, the store and other shards are known by their ports. */}}
    {{- if has .role (list "router" "verifier") }}
    - ports:
        {{- $ports := list }}
        {{- range .Values.etcd.endpoints }}{{ $ports = append $ports (regexFind "[0-9]+$" .) }}{{ end }}
        {{- range uniq $ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- if and (eq .role "cache") .Values.store.location }}
    {{- $url := urlParse (.Values.store.endpoint | default "https://s3.amazonaws.com") }}
    {{- $usual := eq $url.scheme "https" | ternary "443" "80" }}
    - ports: [{port: {{ regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default $usual }}}]
    {{- end }}
    {{- if and (has .role (list "frontend" "operator")) .Values.shards }}
    - ports:
        {{- $ports := list }}
        {{- range .Values.shards }}
          {{- range . }}{{ $ports = append $ports (regexFind "[0-9]+$" .) }}{{ end }}
        {{- end }}
        {{- range uniq $ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- with $policy.extraEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
