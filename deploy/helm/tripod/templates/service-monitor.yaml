{{- if .Values.serviceMonitor.enabled }}
{{- if and .Values.accessFile.secretName (not .Values.apiKey.secretName) }}
{{- fail "with accessFile, /metrics needs a key; set apiKey.secretName too, for the ServiceMonitor to send" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tripod.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "tripod.labels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.apiKey.secretName }}
      authorization:
        type: Bearer
        credentials:
          name: {{ . }}
          key: {{ $.Values.apiKey.secretKey }}
      {{- end }}
{{- end }}
