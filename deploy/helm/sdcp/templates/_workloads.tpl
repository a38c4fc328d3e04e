{{/* A JSON list with one entry for each Deployment and StatefulSet:
  role       what its certificates say that it is
  component  its label, and what follows the release's name in its own
  own        its values
  model      the key in models.extra, for the verifiers and drafters of such a model

A further model's pods have a component of their own. The selectors of the first model's cannot be
changed once they are installed, and must not match them. */}}
{{- define "sdcp.workloads" -}}
{{- $workloads := list }}
{{- range $role := list "frontend" "router" "cache" "verifier" "drafter" }}
  {{- $workloads = append $workloads (dict "role" $role "component" $role "own" (get $.Values $role)) }}
{{- end }}

{{- range $id, $model := .Values.models.extra }}
  {{- range $role := hasKey $model "drafter" | ternary (list "verifier" "drafter") (list "verifier") }}
    {{- /* A value replaces the first model's whole. Merged, a GPU or a node selector could not be dropped. */}}
    {{- $given := get $model $role | default dict }}
    {{- $own := omit (deepCopy (get $.Values $role)) "replicas" }}
    {{- range $field, $value := omit $given "triton" }}{{ $_ := set $own $field $value }}{{ end }}
    {{- range $field, $value := $given.triton }}{{ $_ := set $own.triton $field $value }}{{ end }}
    {{- $workloads = append $workloads (dict "role" $role "component" (print $role "-" $id) "own" $own "model" $id) }}
  {{- end }}
{{- end }}

{{- /* After `helm upgrade --reuse-values` from an earlier chart, the table is missing. */}}
{{- if (.Values.operator).enabled }}
  {{- $own := set (omit .Values.operator "enabled") "replicas" 1 }}
  {{- $workloads = append $workloads (dict "role" "operator" "component" "operator" "own" $own) }}
{{- end }}
{{- toJson $workloads }}
{{- end }}

{{/* The pod's volumes of model repositories, by the folder where each is mounted. Front ends and
the operator see every model at /models/extra/ID or, if it has a volume of its own, at /extra/ID. */}}
{{- define "sdcp.repositories" -}}
{{- $volumes := dict }}
{{- if .own.triton }}
  {{- $own := and .model (get .Values.models.extra .model).volume }}
  {{- $_ := set $volumes "/models" (set (deepCopy ($own | default .Values.models.volume)) "name" "models") }}
{{- else if has .role (list "frontend" "operator") }}
  {{- $_ := set $volumes "/models" (set (deepCopy .Values.models.volume) "name" "models") }}
  {{- range $id, $model := .Values.models.extra }}
    {{- with $model.volume }}
      {{- $_ := set $volumes (print "/extra/" $id) (set (deepCopy .) "name" (print "models-" $id)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* The volume is read-only, or each pod's start would hand the files to its fsGroup. */}}
{{- range $volumes }}{{ with .persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}{{ end }}
{{- toJson $volumes }}
{{- end }}

{{/* What the verifiers of the named models run on. That is part of a model's identity, which a
front end keeps until it restarts. */}}
{{- define "sdcp.namedTritons" -}}
{{- range include "sdcp.workloads" . | fromJsonArray }}
  {{- if and (eq .role "verifier") (or (not .model) (get $.Values.models.extra .model).name) }}
    {{- toJson (pick .own.triton "image" "resources") }}
  {{- end }}
{{- end }}
{{- end }}
