{{/* Any value on one line, so that no text can change the document. JSON leaves two characters that YAML does not. */}}
{{- define "literal" -}}
{{ toJson . | replace "\u0085" "\\u0085" | replace "\u007f" "\\u007f" }}
{{- end }}

{{- define "metadata" -}}
labels: {{ include "literal" .Values.labels }}
{{- with .Values.annotations }}
annotations: {{ include "literal" . }}
{{- end }}
{{- end }}

{{- define "pod" -}}
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  terminationGracePeriodSeconds: 120
  {{- range $field, $value := .Values.pod }}
  {{ $field }}: {{ include "literal" $value }}
  {{- end }}
  containers:
    - name: pytorch
      image: {{ include "literal" .Values.image }}
      imagePullPolicy: {{ .Values.pullPolicy }}
      command: {{ include "literal" .Values.command }}
      terminationMessagePolicy: FallbackToLogsOnError
      env:
        - name: PET_LOCAL_ADDR
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        {{- range .Values.env }}
        - name: {{ quote .name }}
          value: {{ include "literal" .value }}
        {{- end }}
        {{- range .Values.secretVariables }}
        - name: {{ quote . }}
          valueFrom:
            secretKeyRef:
              name: {{ $.Values.name }}
              key: {{ quote . }}
        {{- end }}
      {{- with .Values.devices }}
      resources:
        requests: {{ toJson . }}
        limits: {{ toJson . }}
      {{- end }}
      {{- if .Values.lockMemory }}
      securityContext:
        capabilities:
          add: [IPC_LOCK]
      {{- end }}
      {{- if .Values.hyperpod }}
      ports:
        - containerPort: 8080
      {{- end }}
      volumeMounts:
        - name: job
          mountPath: {{ .Values.jobFolder }}
          readOnly: true
        {{- range .Values.mounts }}
        - name: {{ .name }}
          mountPath: {{ include "literal" .mountPath }}
        {{- end }}
  volumes:
    - name: job
      configMap:
        name: {{ .Values.name }}
        items:
          {{- range .Values.files }}
          - key: {{ quote .key }}
            path: {{ include "literal" .path }}
          {{- end }}
    {{- range .Values.volumes }}
    - {{ include "literal" . }}
    {{- end }}
{{- end }}
