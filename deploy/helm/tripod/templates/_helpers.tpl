{{- define "tripod.name" -}}
{{- ternary .Release.Name (printf "%s-tripod" .Release.Name) (contains "tripod" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "tripod.labels" -}}
app.kubernetes.io/name: tripod
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tripod.metadata" -}}
name: {{ include "tripod.name" . }}
labels:
  {{- include "tripod.labels" . | nindent 2 }}
{{- end -}}
