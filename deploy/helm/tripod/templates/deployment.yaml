{{- $vendors := dict
  "nvidia" (dict "tag" "cuda" "resource" "nvidia.com/gpu")
  "amd" (dict "tag" "opencl" "resource" "amd.com/gpu")
  "intel" (dict "tag" "opencl" "resource" "gpu.intel.com/i915")
  "none" (dict "tag" "cpu") }}
{{- $vendor := required "gpu.vendor must be nvidia, amd, intel or none" (get $vendors .Values.gpu.vendor) }}
{{- $resources := deepCopy .Values.resources }}
{{- if $vendor.resource }}
{{- $_ := merge $resources (dict "limits" (dict (.Values.gpu.resourceName | default $vendor.resource) .Values.gpu.count)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tripod.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .Values.surge }}
      maxUnavailable: {{ ternary 0 1 .Values.surge }}
  selector:
    matchLabels:
      {{- include "tripod.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tripod.labels" . | nindent 8 }}
    spec:
      # A Service called tripod would otherwise set TRIPOD_PORT to a tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drainDelaySeconds .Values.requestTimeoutSeconds 10 }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
        {{- with .Values.gpu.renderGroup }}
        supplementalGroups: [{{ int . }}]
        {{- end }}
      containers:
        - name: tripod
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default $vendor.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range .Values.models | default (ternary (list) (list "/models") (empty .Values.modelVolume)) }}
            - {{ quote . }}
            {{- end }}
            - --ready={{ .Values.ready }}
            - --request-timeout={{ .Values.requestTimeoutSeconds }}
            - --drain-delay={{ .Values.drainDelaySeconds }}
            {{- if .Values.service.grpcPort }}
            - --grpc-port=8001
            {{- end }}
            {{- if .Values.accessFile.secretName }}
            - --access-file=/access/keys.toml
            {{- end }}
            {{- with .Values.fronts }}
            - --fronts={{ . }}
            {{- end }}
            {{- with .Values.decoders }}
            - --decoders={{ . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if and (eq .Values.gpu.vendor "nvidia") (eq (int .Values.gpu.count) 1) }}
            # Named outright, so that a card which never appears shows as degraded.
            - name: TRIPOD_DEVICE
              value: cuda
            - name: TRIPOD_FALLBACK
              value: cpu
            {{- end }}
            {{- with .Values.apiKey.secretName }}
            - name: TRIPOD_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ . }}
                  key: {{ $.Values.apiKey.secretKey }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
            {{- if .Values.service.grpcPort }}
            - name: grpc
              containerPort: 8001
            {{- end }}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            {{- if .Values.modelVolume }}
            - name: models
              mountPath: /models
              readOnly: true
            {{- end }}
            {{- if .Values.accessFile.secretName }}
            # The whole folder, because the kubelet never updates a file that is mounted with subPath.
            - name: access
              mountPath: /access
              readOnly: true
            {{- end }}
      volumes:
        - name: cache
          {{- toYaml (.Values.cacheVolume | default (dict "emptyDir" (dict))) | nindent 10 }}
        {{- with .Values.modelVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.accessFile.secretName }}
        - name: access
          secret:
            secretName: {{ quote . }}
            items:
              - key: {{ quote $.Values.accessFile.secretKey }}
                path: keys.toml
        {{- end }}
      {{- range $key, $value := dict "imagePullSecrets" .Values.image.pullSecrets "nodeSelector" .Values.nodeSelector "tolerations" .Values.tolerations "affinity" .Values.affinity }}
      {{- with $value }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
