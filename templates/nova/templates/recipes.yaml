apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.name }}
  namespace: {{ quote .Values.namespace }}
binaryData:
  {{- range .Values.jobs }}
  {{ .name }}.yaml: {{ $.Files.Get (print "files/" .name ".yaml") | b64enc | quote }}
  {{- end }}
