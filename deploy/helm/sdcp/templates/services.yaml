apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  {{- include "sdcp.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A gateway that drains is not ready, and must keep its name until its sessions have moved.
  publishNotReadyAddresses: true
  selector: {{- include "sdcp.selector" . | nindent 4 }}
  ports:
    - {name: sdcp, port: 9443}
---
{{- with dict "component" "frontend" "Values" .Values "Release" .Release }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  {{- include "sdcp.metadata" . | nindent 2 }}
  {{- with .Values.api.serviceAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.api.serviceType }}
  selector: {{- include "sdcp.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 8080, targetPort: api}
{{- end }}
