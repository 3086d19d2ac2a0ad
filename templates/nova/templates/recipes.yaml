apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.name }}
  namespace: {{ quote .Values.namespace }}
data:
  {{- range .Values.jobs }}
  {{ .name }}.yaml: {{ $.Files.Get (print "files/" .name ".yaml") | toJson }}
  {{- end }}
