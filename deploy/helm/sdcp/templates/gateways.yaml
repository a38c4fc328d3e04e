{{- if not .Values.etcd.endpoints }}
{{- fail "Set etcd.endpoints to every member of your etcd, as HOST:PORT." }}
{{- end }}
{{- if not .Values.models.volume }}
{{- fail "Set models.volume to a volume that holds what `sdcp repo build` wrote." }}
{{- end }}
{{- if and (not .Values.store.location) (or .Values.store.endpoint .Values.store.caSecret) }}
{{- fail "Set store.location to s3://BUCKET/PREFIX, or leave out the rest of store." }}
{{- end }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .Release.Name) }}
{{- fail "The release's name goes into host names: start with a letter, and use at most 40 letters, digits and hyphens." }}
{{- end }}
{{- $caches := printf "%s-cache" .Release.Name }}
{{- with (lookup "apps/v1" "StatefulSet" .Release.Namespace $caches).spec }}
{{- if ne (empty .volumeClaimTemplates) (not (empty $.Values.store.location)) }}
{{- fail (printf "Kubernetes cannot add or remove the caches' volume claims. First run: kubectl --namespace %s delete statefulset %s" $.Release.Namespace $caches) }}
{{- end }}
{{- if and .volumeClaimTemplates (lt (int $.Values.cache.replicas) (int .replicas)) (not ($.Values.store.volume).allowFewerCaches) }}
{{- fail (printf "Each of the %d caches has stored answers on a volume of its own. Copy answers-v1 from those that would go to one that stays, and set store.volume.allowFewerCaches." (int .replicas)) }}
{{- end }}
{{- end }}
{{- $names := list .Values.api.name }}
{{- range $id, $model := .Values.models.extra }}
{{- /* A StatefulSet's name and a hash must fit in a label. */}}
{{- if gt (len (print $.Release.Name "-verifier-" $id)) 52 }}
{{- fail (printf "Shorten the key models.extra.%s: with the release's name, it may have 42 characters." $id) }}
{{- end }}
{{- with $model.name }}
{{- if has . $names }}
{{- fail (printf "Two models are called %s. Change models.extra.%s.name." . $id) }}
{{- end }}
{{- $names = append $names . }}
{{- end }}
{{- end }}

{{- range include "sdcp.workloads" . | fromJsonArray }}
{{- with set (set . "Values" $.Values) "Release" $.Release }}
{{- $own := .own }}
{{- $isCalled := not (has .role (list "frontend" "operator")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-{{ .component }}
  {{- include "sdcp.metadata" . | nindent 2 }}
data:
  sdcp.toml: | {{- include "sdcp.settings" . | trim | nindent 4 }}
---
apiVersion: apps/v1
{{- /* Gateways call each other by the name in a certificate. None calls a front end or the operator. */}}
kind: {{ $isCalled | ternary "StatefulSet" "Deployment" }}
metadata:
  name: {{ .Release.Name }}-{{ .component }}
  {{- include "sdcp.metadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $own.replicas) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- if $isCalled }}
  serviceName: {{ quote .Release.Name }}
  podManagementPolicy: Parallel
  # A new pod has a new address. An update waits for DNS caches to drop the old one.
  minReadySeconds: 30
  {{- end }}
  selector:
    matchLabels: {{- include "sdcp.selector" . | nindent 6 }}
  template: {{- include "sdcp.pod" . | nindent 4 }}
  {{- if and (eq .role "cache") (not .Values.store.location) }}
  {{- /* After `helm upgrade --reuse-values` from an earlier chart, the table is missing. */}}
  {{- $volume := .Values.store.volume | default dict }}
  volumeClaimTemplates:
    - metadata: {name: answers}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $volume.size | default "10Gi" | quote }}}}
        {{- with $volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- if ne .role "operator" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-{{ .component }}
  {{- include "sdcp.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sdcp.selector" . | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
